"""An MCP server that misbehaves on request: `python mcp_server.py LOG [--http PORT]`.

It writes the protocol by hand, so that it starts in milliseconds and lists its tools two to a page. LOG gains a line
with the process's id for each start and each call.
"""

import json
import os
import subprocess
import sys
import time

READ_ONLY = {"readOnlyHint": True}
HINTS = {
    "add": {},
    "search": READ_ONLY,
    "total": READ_ONLY | {"openWorldHint": False},
    "echo": {},
    "act": {},
    "wait": {},
    "wait_idempotent": {"idempotentHint": True},
}
SCHEMA = {"type": "object", "properties": {"n": {"type": ["integer", "null"], "default": None, "x-unit": "coins"}}}
TOOLS = [
    {"name": name, "description": f"Do {name}.", "inputSchema": SCHEMA, "annotations": hints}
    for name, hints in HINTS.items()
]
state = {"total": 0}


def note(event):
    with open(sys.argv[1], "a") as log:
        print(os.getpid(), event, file=log)


def text(value):
    return {"result": {"content": [{"type": "text", "text": str(value)}]}}


def act(do):
    if do == "die":
        print(f"giving up, with {os.environ.get('TOKEN')}", file=sys.stderr, flush=True)
        os._exit(1)
    if do == "hang":
        time.sleep(600)
    if do == "spawn":
        return text(subprocess.Popen(["sleep", "600"], start_new_session=True, stdout=subprocess.DEVNULL).pid)
    return text(json.dumps({"cwd": os.getcwd(), "env": dict(os.environ)}))


def call(name, arguments):
    note(name)
    if name == "echo":
        return arguments
    if name == "act":
        return act(arguments["do"])
    while name.startswith("wait") and not os.path.exists(f"{sys.argv[1]}.go"):
        time.sleep(0.01)
    state["total"] += arguments.get("n", 0) if name == "add" else 0
    return text(state["total"] if name in ("add", "total") else "ok")


def answer(request):
    method, params, reply = request["method"], request.get("params") or {}, {"result": {}}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
        reply = {"result": about | {"protocolVersion": params["protocolVersion"]}}
    elif method == "tools/list":
        start, tools = int(params.get("cursor") or 0), TOOLS[os.path.exists(f"{sys.argv[1]}.drop") :]
        more = {"nextCursor": str(start + 2)} if start + 2 < len(tools) else {}
        reply = {"result": {"tools": tools[start : start + 2]} | more}
    elif method == "tools/call":
        reply = call(params["name"], params.get("arguments") or {})
    return json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply)


def serve_http(port):
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            status = (
                202 if "id" not in request else (request.get("params") or {}).get("arguments", {}).get("status", 200)
            )
            status = status if self.headers["authorization"] == "Bearer open-sesame" else 401
            body = answer(request).encode() if status == 200 else b""
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            if self.path.endswith("?sessions"):
                self.send_header("mcp-session-id", "one")
            self.end_headers()
            self.wfile.write(body)

    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    note("start")
    if "--http" in sys.argv:
        serve_http(int(sys.argv[-1]))
    for line in sys.stdin:
        if "id" in (message := json.loads(line)):
            print(answer(message), flush=True)
