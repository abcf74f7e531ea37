"""A stand-in for a pod with a network of its own, as a node's probes find one.

Its namespace is cabled to the node's device `pod`. A process in it has its own process ids and the
variable that kubelet sets.
"""

from dataclasses import asdict
from pathlib import Path

from lab import control_plane
from lab.guest_node import GuestHost
from lab.hosts import LIFETIME_SECONDS, Host, Lab

CONTAINER = f"""
export KUBERNETES_SERVICE_HOST=10.96.0.1
setsid --fork unshare --pid --fork sleep {LIFETIME_SECONDS} &>/dev/null
"""
IN_THE_GUEST = "/run/netns/pod"


class _GuestPod(Host):
    """Runs commands. `socket_on` cannot reach it."""

    def __init__(self, node: Host) -> None:
        super().__init__(**asdict(node))
        self.node = node

    def command(self, *words: str | Path) -> list[str]:
        return self.node.command("nsenter", f"--net={IN_THE_GUEST}", *words)


def of(lab: Lab, node: Host) -> Host:
    return _GuestPod(node) if isinstance(node, GuestHost) else lab.host(f"pod-{node.name}")


def start(lab: Lab, node: Host, number: int, node_addresses: list[str]) -> None:
    """It gets 10.244.NUMBER.2, and fd00:244:0:NUMBER::2 if its node has an IPv6 address."""
    if isinstance(node, GuestHost):
        node.sh("modprobe veth; ip netns add pod")
        namespace = IN_THE_GUEST
    else:
        namespace = str(lab.add(f"pod-{node.name}").pid)
    no_wait = "echo 0 >/proc/sys/net/ipv6/conf/{}/accept_dad"
    on_node = [f"ip link add pod type veth peer eth0 netns {namespace}", no_wait.format("pod")]
    on_node.append("ip link set pod up")
    inside = [no_wait.format("eth0"), "ip link set lo up", "ip link set eth0 up"]
    networks = [(f"10.244.{number}.", 24), (f"fd00:244:0:{number}::", 64)]
    for via, (prefix, bits) in zip(node_addresses, networks, strict=False):
        on_node.append(f"ip address add {prefix}1/{bits} dev pod")
        inside.append(f"ip address add {prefix}2/{bits} dev eth0")
        inside.append(f"ip route add default via {prefix}1")
        lab.host(control_plane.HOST).sh(f"ip route add {prefix}0/{bits} via {via}")
    node.sh("\n".join(on_node))
    of(lab, node).sh("\n".join([*inside, CONTAINER]))
