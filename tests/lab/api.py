"""A small client for the lab's API server, usable from outside the lab's namespaces."""

import contextlib
import ctypes
import http.client
import json
import queue
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from lab.hosts import Host, LabError

Object = dict[str, Any]
T = TypeVar("T")

PORT = 6443
# The API server closes a connection that has been idle for 90 s.
LONGEST_IDLE_SECONDS = 30
CLONE_NEWNET = 0x40000000
WITHOUT_NAMESPACE = {"Node", "Namespace", "ClusterRole", "ClusterRoleBinding"}
GROUPS = {
    "apps/v1": {"DaemonSet", "Deployment", "ControllerRevision"},
    "rbac.authorization.k8s.io/v1": {"Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"},
}


class ApiError(LabError):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status}: {text}")
        self.status = status


def within(host: Host, work: Callable[[], T]) -> T:
    """Works in the host's network. Only a short-lived thread enters the namespace."""

    def enter_and_work() -> T:
        with open(f"/proc/{host.pid}/ns/net") as namespace:
            if not host.alive() or ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET):
                raise LabError(f"cannot enter the network of {host.name}")
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_work).result()


def socket_on(
    host: Host, family: int = socket.AF_INET, kind: int = socket.SOCK_STREAM, protocol: int = 0
) -> socket.socket:
    return within(host, lambda: socket.socket(family, kind, protocol))


def eventually(what: str, attempt: Callable[[], T], seconds: float = 300) -> T:
    """The first true result. The deadline is only against hanging, so it is generous."""
    start = time.monotonic()
    while not (result := attempt()):
        if (waited := time.monotonic() - start) > seconds:
            raise LabError(f"waited in vain until {what}")
        time.sleep(min(max(waited / 10, 0.05), 1))
    return result


def plural(kind: str) -> str:
    words = re.sub("cys$", "cies", kind.lower().removesuffix("s") + "s")
    return re.sub("class$", "classes", words)


def path(kind: str, name: str = "", namespace: str = "kube-system", version: str = "") -> str:
    version = version or next((group for group, kinds in GROUPS.items() if kind in kinds), "v1")
    parts = ["api" if version == "v1" else "apis", version]
    if namespace and kind not in WITHOUT_NAMESPACE:
        parts += ["namespaces", namespace]
    parts += [plural(kind), name]
    return "/" + "/".join(parts).rstrip("/")


def path_of(manifest: Object) -> str:
    name, namespace = manifest["metadata"]["name"], manifest["metadata"].get("namespace", "")
    return path(manifest["kind"], name, namespace, manifest["apiVersion"])


class Api:
    def __init__(self, host: Host, address: str, authority: Path, token: str) -> None:
        self.host, self.address, self.token = host, address, token
        self.tls = ssl.create_default_context(cafile=authority)
        self._idle: queue.SimpleQueue[tuple[float, http.client.HTTPConnection]]
        self._idle = queue.SimpleQueue()

    def open(
        self,
        method: str,
        url: str,
        body: bytes | None = None,
        content_type: str = "",
        accept: str = "*/*",
    ) -> http.client.HTTPResponse:
        """On a connection of its own, for a reply that is read as it comes."""
        connection = self._connect()
        headers = self._headers(content_type) | {"Accept": accept, "Connection": "close"}
        connection.request(method, url, body, headers)
        return connection.getresponse()

    def exchange(
        self, method: str, url: str, body: bytes | None = None, content_type: str = ""
    ) -> tuple[int, bytes]:
        """Connections are kept, since a handshake costs several times what a request does."""
        connection = self._idle_connection() or self._connect()
        connection.request(method, url, body, self._headers(content_type))
        reply = connection.getresponse()
        content = reply.read()
        if not reply.will_close:
            self._idle.put((time.monotonic(), connection))
        return reply.status, content

    def request(self, method: str, url: str, body: Object | None = None) -> Object:
        content_type = "application/merge-patch+json" if method == "PATCH" else ""
        data = None if body is None else json.dumps(body).encode()
        status, content = self.exchange(method, url, data, content_type)
        if status >= 400:
            raise ApiError(status, f"{method} {url}: {content.decode()}")
        answer: Object = json.loads(content)
        return answer

    def get(self, url: str) -> Object:
        return self.request("GET", url)

    def find(self, url: str) -> Object | None:
        return self._unless_missing("GET", url)

    def items(self, url: str) -> list[Object]:
        return list(self.get(url)["items"])

    def create(self, manifest: Object) -> Object:
        return self.request("POST", path_of(manifest).rpartition("/")[0], manifest)

    def patch(self, url: str, patch: Object) -> Object:
        return self.request("PATCH", url, patch)

    def delete(self, url: str, **options: Any) -> None:
        self._unless_missing("DELETE", url, options)

    def watch(self, url: str) -> Iterator[Object]:
        with self.open("GET", f"{url}?watch=true") as reply:
            yield from map(json.loads, reply)

    def is_ready(self) -> bool:
        try:
            with self.open("GET", "/readyz") as reply:
                return reply.status == 200
        except OSError:
            return False

    def _connect(self) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.address, PORT)
        # It would connect again from the machine's own network.
        connection.auto_open = 0
        with socket_on(self.host) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.connect((self.address, PORT))
            connection.sock = self.tls.wrap_socket(plain, server_hostname=self.address)
        return connection

    def _idle_connection(self) -> http.client.HTTPConnection | None:
        with contextlib.suppress(queue.Empty):
            while True:
                since, connection = self._idle.get_nowait()
                if time.monotonic() - since < LONGEST_IDLE_SECONDS:
                    return connection
                connection.close()
        return None

    def _headers(self, content_type: str) -> dict[str, str]:
        return {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": content_type or "application/json",
            "Accept": "*/*",
        }

    def _unless_missing(self, method: str, url: str, body: Object | None = None) -> Object | None:
        try:
            return self.request(method, url, body)
        except ApiError as error:
            if error.status != 404:
                raise
            return None
