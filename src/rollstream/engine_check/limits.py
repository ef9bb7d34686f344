"""What the check of an engine cannot cover, and why."""

import math
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec

import psutil

from rollstream.config import Config
from rollstream.engines.openai.server import Server
from rollstream.engines.openai.weights import ServerWeights
from rollstream.errors import PermanentError, RollstreamError
from rollstream.stack.folder import in_use
from rollstream.util.gpus import installed_gpus
from rollstream.wire.weights import Layout


async def why_not_start(config: Config) -> str | None:
    """Return why the engine cannot be checked at all, if so."""
    engine = config.engine
    if engine.kind == "sim":
        return "the `sim` engine has no model whose logprobs could be compared"
    if engine.is_plugin:
        return "only your own engine knows what model it runs: compare its logprobs in the trainer, with `rs.mismatch`"
    if engine.url and not find_spec("torch"):
        return "a forward pass needs torch: install rollstream with its [transformers] extra"
    if in_use(config.dir) and (engine.url or (engine.gpus != 0 and installed_gpus())):
        return f"the run is up, and the check would compete for its {'server' if engine.url else 'GPUs'}: stop it first"
    if engine.url and await _has_published_weights(engine.url):
        return f"{engine.url} has the weights that a run gave it, not the model's: restart it first"
    return None


def why_not_compare(layout: Layout | None) -> str | None:
    """Return why this machine cannot run a forward pass of the engine's model, if so."""
    if layout is None:
        return None
    needed = sum(map(math.prod, layout.shapes.values())) * (4 if layout.dtype == "float32" else 2)
    if needed > (free := psutil.virtual_memory().available):
        return f"the forward pass needs {needed / 2**30:.0f} GiB of host memory, and {free / 2**30:.0f} GiB are free"
    return None


def why_not_publish(config: Config) -> str | None:
    """Return why no weights can be published to the engine, if so."""
    if config.engine.url:
        return "the server is yours, so the check neither changes its weights nor puts it to sleep"
    if config.training and config.training.weights == "adapter" and not find_spec("peft"):
        return "making an adapter needs peft, which is not installed"
    return None


def left_out(config: Config) -> Iterator[str]:
    """Yield the parts of the config that a check of one engine on this machine does not use."""
    if config.engine.count > 1:
        yield f"{config.engine.count} engines side by side: one was started"
    if config.ray != "local":
        yield "the cluster's nodes, and whether they see the run's folder: the engine was started on this machine"
    for name in config.models:
        yield f"the auxiliary model {name!r}"


async def _has_published_weights(url: str) -> bool:
    """Ask before an engine is started, since that would resume a server which another run has paused."""
    server = Server(url, "")
    weights = ServerWeights(server)
    weights.dev_mode = True
    try:
        with suppress(KeyError, TypeError):
            await weights.confirm()
    except RollstreamError as error:
        return isinstance(error, PermanentError)
    finally:
        await server.close()
    return False
