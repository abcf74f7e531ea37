"""What a switch of mode, or a removal, does to connections: `make bench-switch`.

A one-node lab cluster is changed while clients in a pod, on the node and outside it use a Service.
A switch is done by the playbook, and by editing the ConfigMap and restarting the DaemonSet. A
removal is done beside the eBPF stand-in. Removals, and switches to or from IPVS, run on the guest.
"""

import argparse
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address
from itertools import pairwise
from typing import Any

from lab import held, replacements, socket_balancer, tools, traffic
from lab.api import eventually
from lab.baseline import CONFIG_MAP, DAEMON_SET, KUBEADM_CONFIG
from lab.cluster import Cluster
from lab.control_plane import ADDRESS
from lab.hosts import Host, Lab
from lab.replacements import NODE_PORT, WEB_SERVICE, manifest

OUTSIDE = "outside"
# kube-proxy reports its first sync a moment before clients can tell.
SECONDS_AFTERWARDS = 2
MODES = ["iptables", "ipvs", "nftables"]
# Conntrack's 300 s for a connection that it has lost track of, cut short.
UNACKNOWLEDGED, SHORT_SECONDS = "net.netfilter.nf_conntrack_tcp_timeout_unacknowledged", 3
ALL_RUNS = [
    (["iptables", "nftables", "iptables"], 0),
    (["iptables", "nftables"], 400),
    (["ipvs", "nftables", "ipvs", "iptables", "ipvs"], 0),
]
COLUMNS = [
    *("Change", "By", "Opened", "Failed: pod, host, outside", "Longest outage"),
    *("Busy survived", "Idle survived", "Longest wait", "Quiet survived", "UDP survived"),
    "Lines unlike a fresh node",
]


def create(lab: Lab, mode: str, guest: bool, services: int = 0) -> Cluster:
    cluster = Cluster.create(lab, mode, size=1, guest=guest)
    cluster.add_host(OUTSIDE, "nft")
    subsets = [{"addresses": [{"ip": ADDRESS}], "ports": [{"port": traffic.BACKEND_PORT}]}]
    for number in range(services):
        name = f"filler-{number}"
        spec = {"clusterIP": str(IPv4Address("10.96.1.0") + number), "ports": [{"port": 80}]}
        cluster.api.create(manifest("v1", "Service", name, "default", spec=spec))
        cluster.api.create(manifest("v1", "Endpoints", name, "default", subsets=subsets))
    if services:
        last = (str(IPv4Address("10.96.1.0") + services - 1), 80)
        eventually("all are served", lambda: traffic.answers(cluster.nodes[0], last))
    return cluster


def forget_pod_range(cluster: Cluster, mode: str) -> None:
    """As after a `kubeadm init` that was told none."""
    _edit(cluster, KUBEADM_CONFIG, "ClusterConfiguration", r"^ *podSubnet: .*\n", "")
    _edit(cluster, CONFIG_MAP, "config.conf", "^clusterCIDR: .*", 'clusterCIDR: ""')
    by_restart(cluster, mode)


def retag(cluster: Cluster, tag: str, mode: str) -> None:
    """The checks take kube-proxy's release from its image. UNPROXY_KUBE_PROXY says which runs."""
    (container,) = cluster.api.get(DAEMON_SET)["spec"]["template"]["spec"]["containers"]
    template = {"spec": {"containers": [container | {"image": f"kube-proxy:{tag}"}]}}
    cluster.api.patch(DAEMON_SET, {"spec": {"template": template}})
    cluster.await_kube_proxy(mode)


def by_playbook(cluster: Cluster, mode: str, **variables: Any) -> str:
    variables |= {"unproxy_mode": mode, "unproxy_wait_timeout": 600}
    done = cluster.playbook("unproxy.kube.switch_mode", **variables)
    assert done.returncode == 0, done.stdout
    cluster.await_kube_proxy(mode)
    return done.stdout


def by_restart(cluster: Cluster, mode: str) -> None:
    _edit(cluster, CONFIG_MAP, "config.conf", "^mode: .*", f"mode: {mode}")
    restarted = {"metadata": {"annotations": {"restarted": str(time.time())}}}
    cluster.api.patch(DAEMON_SET, {"spec": {"template": restarted}})
    cluster.await_kube_proxy(mode)


def _edit(cluster: Cluster, url: str, key: str, line: str, replacement: str) -> None:
    text, count = re.subn(line, replacement, cluster.api.get(url)["data"][key], flags=re.M)
    assert count == 1, text
    cluster.api.patch(url, {"data": {key: text}})


def under_traffic(
    cluster: Cluster, work: Callable[[], object], from_outside: bool = True
) -> list[traffic.Outcome]:
    """Of the pod, the host and the client outside, which uses the node port."""
    node = cluster.nodes[0]
    ways: list[tuple[Host, tuple[str, int]]] = [
        (cluster.pod(node), WEB_SERVICE),
        (node, WEB_SERVICE),
        (cluster.lab.host(OUTSIDE), (cluster.address(node), NODE_PORT)),
    ][: 2 + from_outside]
    with ThreadPoolExecutor(len(ways)) as threads:
        clients = list(threads.map(lambda way: traffic.Client(*way), ways))
        try:
            work()
            time.sleep(SECONDS_AFTERWARDS)
        finally:
            outcomes = list(threads.map(traffic.Client.stop, clients))
    return outcomes


def _observe(
    cluster: Cluster, work: Callable[[], object], from_outside: bool = True
) -> list[object]:
    """The cells of a row."""
    node = cluster.nodes[0]
    clients = [held.Client(it) for it in (cluster.pod(node), node)]
    try:
        outcomes = under_traffic(cluster, work, from_outside)
        node.run("sysctl", f"{UNACKNOWLEDGED}={SHORT_SECONDS}")
        for client in clients * 3:
            client.exchange()
        time.sleep(SHORT_SECONDS + 2)
        # As after a few quiet minutes.
        node.sh(f"sysctl {UNACKNOWLEDGED}=300; conntrack -D -p udp || true")
        tcp, udp = map(sum, zip(*(it.exchange() for it in clients), strict=True))
    finally:
        for client in clients:
            client.stop()
    quiet = len(clients) * len(held.SIZES)
    return [*_cells(outcomes), f"{tcp} of {quiet}", f"{udp} of {len(clients)}"]


def purge_after_closing(cluster: Cluster, mode: str) -> set[str]:
    """The kinds that it removed."""
    removed: set[str] = set()

    def is_done() -> bool:
        for module in ("ipvs_purge", "netfilter_purge"):
            result = cluster.module(module, keep_mode=mode, keep_connections=True)
            removed.update(result["removed"])
        return "opened through kube-proxy" not in str(result["kept"])

    eventually("the carried connections have closed", is_done)
    return removed


def comparable_state(cluster: Cluster) -> list[str]:
    return sorted(cluster.state(cluster.nodes[0]))


def fresh_state(mode: str, services: int = 0, has_pod_range: bool = True) -> list[str]:
    """That of a node which has only ever run this mode."""
    with Lab() as lab:
        cluster = create(lab, mode, mode == "ipvs", services)
        if not has_pod_range:
            forget_pod_range(cluster, mode)
        return comparable_state(cluster)


def measure(modes: list[str], ways: list[str], services: int, has_pod_range: bool) -> None:
    # First, so that no two guests run at once.
    fresh = {it: fresh_state(it, services, has_pod_range) for it in set(modes) - {modes[0]}}
    with Lab() as lab:
        cluster = create(lab, modes[0], "ipvs" in modes, services)
        if not has_pod_range:
            forget_pod_range(cluster, modes[0])
        fresh[modes[0]] = comparable_state(cluster)
        for turn, way in enumerate(ways):
            if turn and modes[-1] != modes[0]:
                by_restart(cluster, modes[0])
                purge_after_closing(cluster, modes[0])
            for old, new in pairwise(modes):
                cells, state = _switch(cluster, new, way)
                name = f"{old} to {new}" + f", {services} more Services" * bool(services)
                _print_row([name, way, *cells, len(set(state) ^ set(fresh[new]))])


def _switch(cluster: Cluster, mode: str, way: str) -> tuple[list[object], list[str]]:
    if way == "playbook":
        cells = _observe(cluster, lambda: by_playbook(cluster, mode))
        removed = purge_after_closing(cluster, mode)
        assert removed <= {"connection_routes", "connection_tables"}, removed
        return cells, comparable_state(cluster)
    cells = _observe(cluster, lambda: by_restart(cluster, mode))
    state = comparable_state(cluster)
    # So that the next switch starts from one mode's state, as the playbook's does.
    purge_after_closing(cluster, mode)
    return cells, state


def measure_removal(mode: str) -> None:
    """The balancer comes once the clients have connected. It serves no other host."""
    with Lab() as lab:
        cluster = create(lab, mode, guest=True)
        node = cluster.nodes[0]
        cluster.install(replacements.cilium())

        def remove() -> None:
            socket_balancer.start(node, cluster.address(node))
            done = cluster.playbook("unproxy.kube.remove", unproxy_wait_timeout=600)
            assert done.returncode == 0, done.stdout

        cells = _observe(cluster, remove, from_outside=False)
        purge_after_closing(cluster, "none")
        left = [it for it in cluster.state(node) if "unproxy" in it or "kube-proxy" in it]
        assert not left, left
        _print_row([f"{mode} removed", "playbook", *cells, ""])


def _cells(outcomes: list[traffic.Outcome]) -> list[object]:
    return [
        sum(it.attempts for it in outcomes),
        ", ".join(str(sum(it.failures)) for it in outcomes),
        f"{max(it.longest_outage for it in outcomes):.1f} s",
        f"{sum(it.busy_survived for it in outcomes)} of {len(outcomes)}",
        f"{sum(it.idle_survived for it in outcomes)} of {len(outcomes)}",
        f"{max(it.longest_wait for it in outcomes):.2f} s",
    ]


def _print_row(cells: list[Any]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", help="from each to the next; by default everything")
    parser.add_argument("--by", choices=["playbook", "restart"], help="by default both")
    parser.add_argument("--services", type=int, default=0, help="so many more, with the modes")
    parser.add_argument("--no-pod-range", action="store_true", help="with an empty clusterCIDR")
    parser.add_argument("--remove", action="store_true", help="remove each of the modes instead")
    parser.add_argument("--kube-proxy", default=tools.KUBERNETES, help="another release, as 1.32")
    options = parser.parse_args()
    if set(options.modes) - set(MODES) or (len(options.modes) == 1 and not options.remove):
        parser.error("name two or more of iptables, ipvs and nftables")
    os.environ["UNPROXY_KUBE_PROXY"] = options.kube_proxy
    ways = [options.by] if options.by else ["playbook", "restart"]
    _print_row(COLUMNS)
    _print_row(["---"] * len(COLUMNS))
    if not options.remove:
        for modes, services in [(options.modes, options.services)] if options.modes else ALL_RUNS:
            measure(modes, ways, services, not options.no_pod_range)
    if options.remove or not options.modes:
        for mode in options.modes or MODES:
            measure_removal(mode)


if __name__ == "__main__":
    main()
