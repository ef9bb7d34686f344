"""HTTP requests to a gateway or a dashboard that a test has started."""

import json
import urllib.error
import urllib.request
from typing import NamedTuple

# Without a proxy from the environment, since every server is on loopback.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Response(NamedTuple):
    status: int
    content_type: str
    text: str

    def json(self):
        return json.loads(self.text)


def request(url, body=None, headers=None):
    """A GET, or with a body a POST of it as JSON."""
    data = None if body is None else json.dumps(body).encode()
    sent = urllib.request.Request(url, data, {"Content-Type": "application/json"} | (headers or {}))
    try:
        response = _OPENER.open(sent, timeout=120)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return Response(response.status, response.headers.get_content_type(), response.read().decode())


def post(url, body):
    """The JSON answer to a POST that must succeed."""
    response = request(url, body)
    assert response.status == 200, f"{url}: {response.status} {response.text}"
    return response.json()


def gateway_url(status):
    """The gateway's URL once it listens, from the run's status. The file in a stored run's folder has an old one."""
    return next((process["detail"]["url"] for process in status["processes"] if process["role"] == "gateway"), None)
