"""How long `keep_connections` pauses many open connections, on a kernel with IPVS.

Beside it, the time that the same kernel takes to delete and create as many conntrack entries, from
requests that were encoded beforehand. Afterwards a byte must cross each connection.
"""

import argparse
import json
import os
import re
import resource
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator

from lab import hosts, tools
from lab.api import socket_on, within

SERVICES = 10
CLIENT, SERVER, PORT = "10.244.1.2", "10.244.2.2", 8080
NETLINK_NETFILTER, NEW, DELETE, NESTED = 12, 0x100, 0x102, 0x8000
REQUEST, CREATE = 1, 0x601
AT_ONCE = 64

NODE = f"""
ip link add client up type veth peer eth0 netns "$1"; ip address add 10.244.1.1/24 dev client
ip link add server up type veth peer eth0 netns "$2"; ip address add 10.244.2.1/24 dev server
ip link add kube-ipvs0 type dummy
iptables-nft -t nat -A POSTROUTING -m mark --mark 1 -j MASQUERADE
sysctl -qw net.ipv4.{{ip_forward,vs.conntrack,vs.expire_nodest_conn}}=1
for number in $(seq {SERVICES}); do
    ip address add 10.96.0.$number/32 dev kube-ipvs0
    ipvsadm -A -t 10.96.0.$number:80 -s rr
    ipvsadm -a -t 10.96.0.$number:80 -r {SERVER}:$(({PORT} + number)) -m
done
"""
END = """
ip link set eth0 up; ip address add "$1/24" dev eth0; ip route add default via "${1%.*}.1"
"""


def attribute(kind: int, *parts: bytes) -> bytes:
    value = b"".join(parts)
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def ends(kind: int, source: tuple[str, int], destination: tuple[str, int]) -> bytes:
    both = list(enumerate((source, destination), 1))
    addresses = [attribute(place, socket.inet_aton(it[0])) for place, it in both]
    ports = [attribute(place + 1, struct.pack("!H", it[1])) for place, it in both]
    protocol = attribute(1, bytes([socket.IPPROTO_TCP]))
    return attribute(
        kind | NESTED, attribute(1 | NESTED, *addresses), attribute(2 | NESTED, protocol, *ports)
    )


def message(kind: int, flags: int, *attributes: bytes) -> bytes:
    body = bytes([socket.AF_INET, 0, 0, 0]) + b"".join(attributes)
    return struct.pack("IHHII", 16 + len(body), kind, flags, 0, 0) + body


def requests(count: int) -> Iterator[tuple[bytes, bytes]]:
    """For each connection, the requests that create and delete a translated entry."""
    for number in range(count):
        client = (CLIENT, 1024 + number // SERVICES)
        service = (f"10.96.0.{1 + number % SERVICES}", 80)
        port = attribute(1, struct.pack("!H", PORT + 1 + number % SERVICES))
        server = attribute(1, socket.inet_aton(SERVER)) + attribute(3 | NESTED, port)
        rest = [attribute(13 | NESTED, server), attribute(7, struct.pack("!I", 900))]
        there, back = ends(1, client, service), ends(2, service, client)
        yield message(NEW, CREATE, there, back, *rest), message(DELETE, REQUEST, there)


def kernel_seconds(host: hosts.Host, count: int) -> float:
    creates, deletes = (
        [b"".join(kind[start : start + AT_ONCE]) for start in range(0, count, AT_ONCE)]
        for kind in zip(*requests(count), strict=True)
    )
    host.run("conntrack", "--count")
    with socket_on(host, socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as kernel:
        for batch in creates:
            kernel.send(batch)
        start = time.monotonic()
        for batch in deletes + creates:
            kernel.send(batch)
        seconds = time.monotonic() - start
        kernel.setblocking(False)
        try:
            sys.exit(f"the kernel refused a request: {kernel.recv(64).hex()}")
        except BlockingIOError:
            host.run("conntrack", "--flush")
    return seconds


def connect(client: hosts.Host, server: hosts.Host, count: int) -> list[list[socket.socket]]:
    listeners = [socket_on(server) for _ in range(SERVICES)]
    for number, listener in enumerate(listeners, 1):
        listener.bind((SERVER, PORT + number))
        listener.listen()

    def both_ends(number: int) -> list[socket.socket]:
        near = socket.socket()
        near.connect((f"10.96.0.{1 + number % SERVICES}", 80))
        return [near, listeners[number % SERVICES].accept()[0]]

    return within(client, lambda: [both_ends(number) for number in range(count)])


def survives(near: socket.socket, far: socket.socket) -> bool:
    try:
        near.send(b"?")
        far.settimeout(20)
        return far.recv(1) == b"?"
    except OSError:
        return False


def measure(count: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * count + 1000,) * 2)
    with hosts.Lab() as lab:
        node, client, server = map(lab.add, ("node", "client", "server"))
        node.sh(NODE, str(client.pid), str(server.pid))
        client.sh(END, CLIENT)
        server.sh(END, SERVER)
        kernel = kernel_seconds(node, count)
        print(f"the guest's kernel takes {kernel:.2f} s; opening the connections", flush=True)
        connections = connect(client, server, count)
        print("carrying them", flush=True)
        node.write("/run/args", json.dumps({"keep_connections": True}))
        start = time.monotonic()
        result = json.loads(node.run(tools.binary("ipvs_purge"), "/run/args").stdout)
        whole = time.monotonic() - start
        pause = float(re.findall(r"pause of ([\d.]+) s", result["msg"])[0])
        print(f"{result['connections']}, in a run of {whole:.2f} s")
        print(f"pause {pause:.2f} s, the kernel {kernel:.2f} s: {pause / kernel:.2f}x", flush=True)
        if not all(survives(*it) for it in connections):
            sys.exit("a connection broke")
        print(f"all {count} survived")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=50_000)
    parser.add_argument("--kernel", default="6.1", help="the guest's")
    options = parser.parse_args()
    if os.environ.get("UNPROXY_GUEST"):
        return measure(options.count)
    with hosts.Lab() as lab:
        native = kernel_seconds(lab.add("node"), options.count)
    print(f"this machine's own kernel deletes and creates as many in {native:.2f} s", flush=True)
    again = ["env", f"PYTHONPATH={tools.ROOT / 'tests'}", sys.executable, __file__]
    guest = [str(tools.ROOT / "tests/lab/guest"), f"--kernel={options.kernel}"]
    subprocess.run([*guest, *again, str(options.count)], check=True)


if __name__ == "__main__":
    main()
