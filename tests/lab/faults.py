"""A relay in front of the lab's real API server, through which a test makes requests go wrong."""

import contextlib
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from lab.api import Object, socket_on
from lab.cluster import Cluster

Reply = tuple[int, bytes]


@dataclass
class Request:
    method: str
    url: str
    forward: Callable[[str], Reply]
    """Sends it on to the API server, at the given URL."""

    @property
    def writes(self) -> bool:
        return self.method != "GET" and "selfsubjectaccessreviews" not in self.url


Rule = Callable[[Request], Reply | None]
"""Gives the reply, or None to close the connection without one."""


def error(status: int) -> Reply:
    return status, json.dumps({"kind": "Status", "code": status, "message": "injected"}).encode()


def write_kubeconfig(file: Path, cluster: Object, user: Object) -> str:
    config = {
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": user}],
    }
    file.write_text(json.dumps(config))
    return str(file)


class Relay:
    """Plain HTTP on the first node's loopback."""

    def __init__(self, cluster: Cluster, rule: Rule) -> None:
        class Handler(BaseHTTPRequestHandler):
            def relay(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))

                def forward(url: str) -> Reply:
                    kind = self.headers["Content-Type"]
                    return cluster.api.exchange(self.command, url, body, kind)

                if reply := rule(Request(self.command, self.path, forward)):
                    with contextlib.suppress(OSError):
                        self.send_response(reply[0])
                        self.send_header("Content-Length", str(len(reply[1])))
                        self.end_headers()
                        self.wfile.write(reply[1])

            do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = relay

            def log_message(self, *_: object) -> None:
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.server.socket.close()
        self.server.socket = socket_on(cluster.nodes[0])
        self.server.socket.bind(("127.0.0.1", 0))
        self.server.socket.listen()
        port = self.server.socket.getsockname()[1]
        file = cluster.lab.folder / f"relay-{port}.conf"
        self.kubeconfig = write_kubeconfig(file, {"server": f"http://127.0.0.1:{port}"}, {})

    def __enter__(self) -> "Relay":
        threading.Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.server.shutdown()
        self.server.server_close()
