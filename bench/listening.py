"""What it costs a node to count its real connections, in new connections a second and in memory.

The node has rules in the shape of nftables mode's, which is the quickest, and no replacement.
So each connection is counted in every place that can count it.
"""

import argparse
import json
import math
import socket
import statistics
import struct
import sys
import time
from pathlib import Path
from typing import Any

from lab import hosts, tools
from lab.api import socket_on, within

CLIENT, SERVER, PORT = "10.244.1.2", "10.244.2.2", 8080
ROUNDS, EACH_ROUND = 400, 500
FIRST_STRANGER = int.from_bytes(socket.inet_aton("100.64.0.1"), "big")
RESET_ON_CLOSE = struct.pack("ii", 1, 0)
# With CONFIG_IRQ_TIME_ACCOUNTING a thread's CPU time lacks the forwarding. Go by wall time there.
CLOCKS = {"CPU time": time.thread_time, "wall time": time.perf_counter}

NODE = """
ip link add client up type veth peer eth0 netns "$1"; ip address add 10.244.1.1/24 dev client
ip link add server up type veth peer eth0 netns "$2"; ip address add 10.244.2.1/24 dev server
ip route add 100.64.0.0/10 via 10.244.1.2
sysctl -qw net.ipv4.ip_forward=1 net.netfilter.nf_conntrack_tcp_timeout_close=0
"""
END = """
ip link set eth0 up; ip address add "$1/24" dev eth0; ip route add default via "${1%.*}.1"
"""
# The strangers are dropped once they are counted, so that they do not fill conntrack too.
RULES = """
table ip kube-proxy {{
  chain endpoint {{ meta l4proto {{ tcp, udp }} dnat to {server}; }}
  map service-ips {{
    type ipv4_addr . inet_proto . inet_service : verdict; elements = {{ {all} }}
  }}
  chain prerouting {{
    type nat hook prerouting priority -100; ip daddr . meta l4proto . th dport vmap @service-ips
  }}
}}
table ip firewall {{
  chain forward {{ type filter hook forward priority 0; ip saddr 100.64.0.0/10 drop; }}
}}
"""


def service(number: int) -> str:
    return f"10.96.{number // 250}.{1 + number % 250}"


def task(node: hosts.Host, name: str, spec: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """One task of `rehearse`. Returns what it found, and its largest size in MiB."""
    host = {"settings": {"variables": {"unproxy_node_name": "node"}}, "spec": spec}
    call = {"task": name, "run": {"operation": "rehearse"}, "hosts": [host]}
    node.write("/run/args", json.dumps({"call": call}))
    timed: list[str | Path] = ["time", "--format=%M", tools.binary("rollout_node"), "/run/args"]
    done = node.run(*timed)
    (found,) = json.loads(done.stdout)["found"]
    assert not found["error"], found["error"]
    return found, int(done.stderr.split()[-1]) / 1024


def time_a_round(listener: socket.socket, services: int) -> dict[str, float]:
    """The kernel takes each packet through the node on this thread, and so in its CPU time."""
    start = {name: clock() for name, clock in CLOCKS.items()}
    for number in range(EACH_ROUND):
        with socket.socket() as near:
            near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
            near.connect((service(number % min(services, 100)), 80))
            far, _ = listener.accept()
        far.close()
    return {name: clock() - start[name] for name, clock in CLOCKS.items()}


def compare_rates(node: hosts.Host, client: hosts.Host, server: hosts.Host, services: int) -> None:
    """In short turns, so that whatever else the machine does meets both alike."""
    rounds: dict[str, list[dict[str, float]]] = {"flags dormant;": [], "": []}
    with socket_on(server) as listener:
        listener.bind((SERVER, PORT))
        listener.listen()
        for turn in range(ROUNDS):
            for flags, taken in sorted(rounds.items(), reverse=turn % 2 == 1):
                node.run("nft", f"add table ip unproxy-traffic {{ {flags} }}")
                taken.append(within(client, lambda: time_a_round(listener, services)))
    for clock in CLOCKS:
        without, listening = ([it[clock] for it in taken] for taken in rounds.values())
        costs = sorted(1 - a / b for a, b in zip(without, listening, strict=True))
        low, high = (costs[ROUNDS // 2 + side * math.isqrt(ROUNDS)] for side in (-1, 1))
        rate = EACH_ROUND / statistics.median(without)
        print(
            f"by {clock}, listening costs {statistics.median(costs):.1%} of {rate:,.0f} new "
            f"connections a second (the median of {ROUNDS} pairs; {low:.1%} to {high:.1%} with "
            "95% confidence)"
        )


def send_strangers(client: hosts.Host, count: int, services: int) -> None:
    targets = [service(it) for it in range(services)]
    with socket_on(client, socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        for number in range(count):
            target = targets[number % services]
            ends = struct.pack("!I", FIRST_STRANGER + number) + socket.inet_aton(target)
            header = struct.pack("!BBHIBBH", 0x45, 0, 28, 0, 64, socket.IPPROTO_UDP, 0) + ends
            raw.sendto(header + struct.pack("!HHHH", 40000, 53, 8, 0), (target, 0))


def kernel_mib() -> float:
    """Of the whole machine, once what was freed has been given back."""
    time.sleep(2)
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(fields[it].split()[0]) for it in ("SUnreclaim", "Percpu", "VmallocUsed")) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=1_000_000)
    options = parser.parse_args()
    with hosts.Lab() as lab:
        node, client, server = map(lab.add, ("node", "client", "server"))
        node.sh(NODE, str(client.pid), str(server.pid))
        client.sh(END, CLIENT)
        server.sh(END, SERVER)
        ports = ("tcp . 80", "udp . 53")
        each = (f"{service(it)} . {port}" for it in range(options.services) for port in ports)
        rules = RULES.format(
            server=f"{SERVER}:{PORT}", all=", ".join(f"{it} : goto endpoint" for it in each)
        )
        node.run("nft", "-f", "-", input=rules)
        task(node, "check", {})
        compare_rates(node, client, server, options.services)

        node.run("nft", "delete table ip unproxy-traffic")
        before = kernel_mib()
        checked, _ = task(node, "check", {})
        send_strangers(client, options.clients, options.services)
        in_kernel = kernel_mib() - before
        heard, in_module = task(node, "listen", {"machine": checked["machine"]})
        counts = heard["traffic"]["counts"]
        print(f"{counts['seen']:,} clients seen, of which {counts['unnamed']:,} were not listed")
        print(f"memory: {in_kernel:.1f} MiB in the kernel, {in_module:.1f} MiB to read the counts")
        if counts["seen"] != options.clients:
            sys.exit("the node miscounted")


if __name__ == "__main__":
    main()
