"""A stand-in for a long link, for kernels without netem. It does not show TCP's slow start."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable

from lab.api import socket_on
from lab.hosts import Host

Address = tuple[str, int]


class SlowLink:
    """A TCP relay on a lab host. Each answer that follows the client's data ends a round trip."""

    def __init__(self, host: Host, front: Address, back: Address, round_trip: float) -> None:
        self.round_trips = 0
        self._host, self._back, self._one_way = host, back, round_trip / 2
        self._awaiting_answer: set[socket.socket] = set()
        self._listener = socket_on(host)
        self._listener.bind(front)
        self._listener.listen()
        _start(self._accept)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while True:
            self._relay(self._listener.accept()[0])

    def _relay(self, client: socket.socket) -> None:
        def note_answer() -> None:
            self.round_trips += client in self._awaiting_answer
            self._awaiting_answer.discard(client)

        server = socket_on(self._host)
        server.connect(self._back)
        self._carry(client, server, lambda: self._awaiting_answer.add(client))
        self._carry(server, client, note_answer)

    def _carry(self, source: socket.socket, sink: socket.socket, note: Callable[[], None]) -> None:
        on_the_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

        def receive() -> None:
            try:
                while data := source.recv(1 << 20):
                    note()
                    on_the_way.put((time.monotonic() + self._one_way, data))
            finally:
                on_the_way.put((0, b""))

        def deliver() -> None:
            for due, data in iter(on_the_way.get, (0, b"")):
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _start(receive)
        _start(deliver)


def _start(work: Callable[[], None]) -> None:
    def until_closed() -> None:
        with contextlib.suppress(OSError):
            work()

    threading.Thread(target=until_closed, daemon=True).start()
