"""A mock of a larger cluster: it relays the real API server, and repeats each Node and pod."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from lab.api import PORT, Api, socket_on
from lab.control_plane import ADDRESS
from lab.faults import write_kubeconfig

MOCK_PORT = PORT + 1


def repeated(page: bytes, times: int) -> bytes:
    whole = json.loads(page)
    key = "rows" if "rows" in whole else "items"
    text = json.dumps(whole[key] or [])
    for copy in range(1, times):
        whole[key] += json.loads(re.sub(r"node\d{4}", rf"\g<0>-{copy}", text))
    return json.dumps(whole, separators=(",", ":")).encode()


def start(api: Api, times: int, kubeconfig: Path) -> str:
    """Plain HTTP on the lab's control host, until this process ends. Returns the kubeconfig."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self) -> None:
            body, url = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.path
            repeats = re.search(r"/(nodes|pods)\?", url) and not re.search(
                "fieldSelector=[^&]", url
            )
            if repeats:
                url = re.sub(r"limit=(\d+)", lambda it: f"limit={int(it[1]) // times}", url)
            with api.open(self.command, url, body, accept=self.headers["Accept"]) as reply:
                said = repeated(reply.read(), times) if repeats else reply.read()
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.send_header("Content-Length", str(len(said)))
            self.end_headers()
            self.wfile.write(said)

        do_GET = do_POST = relay

        def log_message(self, *_: object) -> None:
            pass

    server = HTTPServer((ADDRESS, MOCK_PORT), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = socket_on(api.host)
    server.socket.bind((ADDRESS, MOCK_PORT))
    server.socket.listen()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return write_kubeconfig(kubeconfig, {"server": f"http://{ADDRESS}:{MOCK_PORT}"}, {})
