"""The dashboard's HTTP server. It has no route that writes."""

import ipaddress
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_LATEST

from rollstream.errors import InputError, RollstreamError
from rollstream.monitoring.prometheus import exposition
from rollstream.ui.index.curves import CurveQuery
from rollstream.ui.index.lists import Count, GroupQuery
from rollstream.ui.view import View

Query = TypeVar("Query", bound=msgspec.Struct)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # The page builds no markup from data. If it ever did, this policy would keep that from running or fetching.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class _StepRange(msgspec.Struct):
    first: Count
    last: Count


class _DetailQuery(msgspec.Struct):
    skip: Count | None = None


@asynccontextmanager
async def serving(view: View, host: str, port: int, allowed_hosts: Collection[str] = ()) -> AsyncIterator[str]:
    """Serve the dashboard, and yield its URL."""
    app = web.Application(middlewares=[_guard(view, {name.lower() for name in ("localhost", host, *allowed_hosts)})])
    app.add_routes(_routes(view))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{port}, so pass another --host or --port: {error}") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def _routes(view: View) -> web.RouteTableDef:
    routes = web.RouteTableDef()
    static = dict(_files_in(files("rollstream.ui").joinpath("static")))

    @routes.get("/health")
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    @routes.get("/metrics")
    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=exposition(await view.status()), headers={"Content-Type": CONTENT_TYPE_LATEST})

    @routes.get("/api/overview")
    async def overview(_: web.Request) -> web.Response:
        return _json(await view.overview())

    @routes.get("/api/curves")
    async def curves(request: web.Request) -> web.Response:
        return _json(await view.curves(_query(request, CurveQuery, name=request.query.getall("name", []))))

    @routes.get("/api/comparison")
    async def comparison(request: web.Request) -> web.Response:
        steps = _query(request, _StepRange)
        return _json(await view.comparison(steps.first, steps.last))

    @routes.get("/api/groups")
    async def groups(request: web.Request) -> web.Response:
        return _json(await view.groups(_query(request, GroupQuery)))

    @routes.get("/api/outcomes")
    async def outcomes(request: web.Request) -> web.Response:
        before, outcome, text = (request.query.get(name, "") for name in ("before", "outcome", "text"))
        if before and not (before.isdecimal() and len(before) < 19):
            return _json({"error": "`before` is a position in the journal"}, 400)
        return _json(await view.outcomes_before(int(before) if before else None, outcome, text))

    @routes.get("/api/outcomes/{position:[1-9][0-9]{0,17}}")
    async def outcome(request: web.Request) -> web.Response:
        found = await view.outcome(int(request.match_info["position"]), _query(request, _DetailQuery).skip)
        return _json(found) if found else _json({"error": "there is no outcome at that position"}, 404)

    @routes.get("/api/outcomes/{position:[1-9][0-9]{0,17}}/images/{digest:[0-9a-f]{64}}")
    async def image(request: web.Request) -> web.Response:
        if not (found := await view.image(int(request.match_info["position"]), request.match_info["digest"])):
            return _json({"error": "the group at that position has no such image"}, 404)
        return web.Response(body=found[0], content_type=found[1])

    @routes.get("/{name:.*}")
    async def page(request: web.Request) -> web.Response:
        name = request.match_info["name"] or "index.html"
        if name not in static:
            raise web.HTTPNotFound
        return web.Response(body=static[name], content_type=_TYPES[name.rpartition(".")[2]], charset="utf-8")

    return routes


def _files_in(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _files_in(entry, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry.read_bytes()


def _guard(view: View, names: Collection[str]) -> Middleware:
    """Return middleware that refuses unknown host names, turns errors into JSON, and adds the security headers."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path == "/health" or _is_allowed_host(request.host, names):
                response = await handler(request)
            else:
                response = web.Response(status=403, text="Unknown host name. Allow it with `--allow-host NAME`.\n")
        except RollstreamError as error:
            response = _json(view.unavailable(error), 400 if isinstance(error, InputError) else 503)
        response.headers.update(_HEADERS)
        return response

    return guard


def _is_allowed_host(header: str, names: Collection[str]) -> bool:
    """Return whether a Host header is an IP address or one of `names`.

    This prevents DNS rebinding: any web site can point a name of its own at this machine and then read the responses,
    which it cannot do with an address.
    """
    host = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host.lower() in names
    return True


def _query(request: web.Request, kind: type[Query], **lists: Any) -> Query:
    try:
        return msgspec.convert({**request.query, **lists}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the query is not valid: {error}") from None


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
