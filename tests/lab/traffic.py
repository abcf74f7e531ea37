"""The server behind the lab's Services, and a client that keeps connecting to one of them."""

import contextlib
import json
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from lab import tools
from lab.api import eventually, socket_on
from lab.hosts import Host

BACKEND_PORT = 8080
PAUSE_SECONDS = 0.25 if os.environ.get("UNPROXY_GUEST") else 0.02
MOST_ATTEMPTS = 100_000
LONGEST_SECONDS = 3600


@dataclass
class Outcome:
    attempts: int
    failures: list[int]
    """How many of them failed, in each step."""
    longest_outage: float
    idle_survived: bool = True
    busy_survived: bool = True
    longest_wait: float = 0
    """For an answer on the busy connection, while it lasted."""
    late: int = 0
    """How many of a patient client's connections had to send a packet again."""

    @property
    def open_connection_survived(self) -> bool:
        return self.idle_survived and self.busy_survived


class Client:
    """On a host: opens one connection after another, and holds an idle and a busy one open."""

    def __init__(self, host: Host, target: tuple[str, int], is_patient: bool = False) -> None:
        python = ["env", f"PYTHONPATH={tools.ROOT / 'tests'}", sys.executable]
        command = [
            *python,
            "-m",
            "lab.traffic",
            "persist" if is_patient else "connect",
            *map(str, target),
        ]
        self.process = host.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.process.stdout
        assert self.process.stdout.readline() == b"connected\n"

    def next_step(self) -> None:
        assert self.process.stdin
        os.write(self.process.stdin.fileno(), b".")

    def stop(self) -> Outcome:
        return Outcome(**json.loads(self.process.communicate()[0]))


def answers(host: Host, target: tuple[str, int]) -> bool:
    """Port 53 is asked over UDP."""
    kind = socket.SOCK_DGRAM if target[1] == 53 else socket.SOCK_STREAM
    with socket_on(host, _family(target[0]), kind) as connection:
        return _answers(connection, target)


@contextlib.contextmanager
def asking(
    host: Host, target: tuple[str, int], kind: int = socket.SOCK_STREAM
) -> Iterator[list[float]]:
    """A client that gives up quickly, and keeps trying. Yields the times of its failures."""

    def is_answered() -> bool:
        with socket_on(host, _family(target[0]), kind) as client, contextlib.suppress(OSError):
            client.settimeout(0.2)
            client.connect(target)
            return kind == socket.SOCK_STREAM or bool(client.send(b"?") and client.recv(1))
        return False

    def ask() -> None:
        while not stop.wait(0.05) and time.monotonic() < deadline:
            if not is_answered():
                silent.append(time.monotonic())

    eventually("the client is served", is_answered)
    silent: list[float] = []
    stop, deadline = threading.Event(), time.monotonic() + LONGEST_SECONDS
    asker = threading.Thread(target=ask)
    asker.start()
    try:
        yield silent
    finally:
        stop.set()
        asker.join()


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _answers(connection: socket.socket, target: tuple[str, int] | None) -> bool:
    try:
        connection.settimeout(20)
        if target:
            connection.connect(target)
        connection.sendall(b"?")
        return connection.recv(1) == b"?"
    except OSError:
        return False


def _talk(busy: socket.socket, stop: threading.Event, outcome: Outcome) -> None:
    while not stop.wait(PAUSE_SECONDS):
        start = time.monotonic()
        if not _answers(busy, None):
            outcome.busy_survived = False
            return
        outcome.longest_wait = max(outcome.longest_wait, time.monotonic() - start)


def _connect(target: tuple[str, int], is_patient: bool) -> Outcome:
    outcome = Outcome(0, [0], 0)
    last_answer = time.monotonic()
    deadline = last_answer + LONGEST_SECONDS
    stop = threading.Event()
    with socket.create_connection(target, 60) as idle, socket.create_connection(target, 60) as busy:
        talk = threading.Thread(target=_talk, args=[busy, stop, outcome], daemon=True)
        talk.start()
        print("connected", flush=True)
        while outcome.attempts < MOST_ATTEMPTS and time.monotonic() < deadline:
            # A byte on standard input begins the next step, and its end is the signal to stop.
            if select.select([0], [], [], PAUSE_SECONDS)[0]:
                if not os.read(0, 1):
                    break
                outcome.failures.append(0)
            outcome.attempts += 1
            with socket.socket(_family(target[0])) as connection:
                # A lost SYN would be sent again and hide the loss; this makes it a failure.
                limit, start = 0 if is_patient else 900, time.monotonic()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)
                if _answers(connection, target):
                    last_answer = time.monotonic()
                    outcome.late += last_answer - start > 1
                    continue
            outcome.failures[-1] += 1
            if is_patient:
                waited = time.monotonic() - start
                print(f"{time.ctime()}: {target} failed after {waited:.1f} s", file=sys.stderr)
            outcome.longest_outage = max(outcome.longest_outage, time.monotonic() - last_answer)
        stop.set()
        outcome.idle_survived = _answers(idle, None)
        talk.join()
    return outcome


class _Echo(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        with contextlib.suppress(OSError):
            while data := self.request.recv(65536):
                self.request.sendall(data)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


def _serve(address: str) -> None:
    _Server.address_family = _family(address)
    threading.Thread(target=_Server((address, BACKEND_PORT), _Echo).serve_forever).start()
    with socket.socket(_family(address), socket.SOCK_DGRAM) as server:
        server.bind((address, BACKEND_PORT))
        while True:
            with contextlib.suppress(OSError):
                server.sendto(*server.recvfrom(512))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", address]:
            _serve(address)
        case ["connect" | "persist" as manner, address, port]:
            print(json.dumps(vars(_connect((address, int(port)), manner == "persist"))))
