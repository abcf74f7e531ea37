"""A guest node with three pods, a network policy, and clients that keep trying them.
A second guest has one more pod.

The pods are network namespaces, cabled as Calico's CNI plugin does it. That plugin does not run.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lab import tools, traffic
from lab.api import Object, eventually, path_of
from lab.cluster import Cluster
from lab.dataplane import DNS_SERVICE
from lab.hosts import Host, Lab
from lab.replacements import WEB_SERVICE, manifest
from lab.traffic import BACKEND_PORT

LOGS = tools.ROOT / "target/plugin-logs"
GUARDED_SERVICE = ("10.96.0.81", 80)
HOSTS_SERVICE = ("10.96.0.82", 80)
# Calico's eBPF data plane forwards a node port only to pods, and `web` has none.
NODE_PORT = 30081
HOSTS = "192.168.77.0/24"
SECOND_NODES_TUNNEL = "10.244.2.1/32"
HEALTH_CHECK_PORT = 31999
PODS = {"pod": "10.244.1.2", "server": "10.244.1.3", "intruder": "10.244.1.4"}
PYTHON = ["env", f"PYTHONPATH={tools.ROOT / 'tests'}", sys.executable]

CABLE = """
name=$1 device=$2 address=$3
[ -e "/run/netns/$name" ] || ip netns add "$name"
ip link add "$device" address ee:ee:ee:ee:ee:ee up type veth peer eth0 netns "$name"
ip route add "$address" dev "$device"
ip -n "$name" -batch - <<END
link set lo up
link set eth0 up
address add $address/32 dev eth0
route add default via 169.254.1.1 dev eth0 onlink
neighbour add 169.254.1.1 lladdr ee:ee:ee:ee:ee:ee dev eth0
END
"""


@dataclass
class Seen:
    """What the clients saw during one change."""

    opened: int = 0
    failed: dict[str, int] = field(default_factory=dict)
    """New TCP connections, by client."""
    late: int = 0
    """Those that were held while Felix moved, and then answered."""
    broken: list[str] = field(default_factory=list)
    """The clients that lost an open TCP connection, or whose connected UDP socket went silent."""
    intrusions: int = 0


class Scene:
    def __init__(self, lab: Lab, mode: str, size: int, guests: int) -> None:
        self.cluster = Cluster.create(lab, mode, size, guest=True, guest_count=guests)
        self.node, *self.other_guests = self.cluster.nodes[:guests]
        self.judged: dict[str, Seen] = {}
        self.outside = self.cluster.add_host("outside", "nft")
        self.node.run("ip", "link", "delete", "pod")
        for name, address in PODS.items():
            self._add_pod(self.node, name, address)
        for number, guest in enumerate(self.other_guests, 2):
            guest.run("ip", "link", "delete", "pod")
            self._add_pod(guest, "pod", f"10.244.{number}.2")
        self._serve(PODS["server"], *_in_pod("server"))
        self.cluster.install(_guarded_service())
        eventually("the server answers", lambda: self.reaches("pod", GUARDED_SERVICE))
        assert self.reaches("intruder", GUARDED_SERVICE), "only the policy may keep it out"

    def _serve(self, address: str, *entering: str) -> None:
        serve = [*PYTHON, "-m", "lab.traffic", "serve", address]
        self.node.sh('setsid --fork "$@" &>/dev/null', *entering, *serve)

    def _add_pod(self, node: Host, app: str, address: str) -> None:
        name = f"{app}-{node.name}"
        device = "cali" + hashlib.sha1(f"default.{name}".encode()).hexdigest()[:11]
        node.sh(CABLE, app, device, address)
        spec = {"nodeName": node.name, "containers": [{"name": name, "image": "stand-in"}]}
        pod = manifest("v1", "Pod", name, "default", spec=spec)
        pod["metadata"]["labels"] = {"app": app}
        self.cluster.api.create(pod)
        host = self.cluster.address(node)
        status = {"podIP": address, "podIPs": [{"ip": address}], "hostIP": host}
        self.cluster.api.patch(f"{path_of(pod)}/status", {"status": status})

    def reaches(self, pod: str, target: tuple[str, int], on: Host | None = None) -> bool:
        connect = ["timeout", "3", "bash", "-c", f"</dev/tcp/{target[0]}/{target[1]}"]
        return not (on or self.node).run(*_in_pod(pod), *connect, check=False).returncode

    def await_policy(self) -> None:
        eventually("the policy holds", lambda: not self.reaches("intruder", GUARDED_SERVICE))
        eventually("it lets the pod in", lambda: self.reaches("pod", GUARDED_SERVICE))
        for guest in self.other_guests:
            reaches = partial(self.reaches, "pod", GUARDED_SERVICE, guest)
            eventually(f"and the pod of {guest.name}", reaches)

    def add_health_check(self) -> None:
        spec = {"type": "LoadBalancer", "clusterIP": "10.96.0.90", "ports": [{"port": 80}]}
        local = {"externalTrafficPolicy": "Local", "healthCheckNodePort": HEALTH_CHECK_PORT}
        self.cluster.install([manifest("v1", "Service", "edge", "default", spec=spec | local)])
        eventually("kube-proxy answers there", lambda: self.is_open(HEALTH_CHECK_PORT))

    def add_service_on_the_host(self, annotations: dict[str, str]) -> None:
        address, (cluster_ip, port) = self.cluster.address(self.node), HOSTS_SERVICE
        self._serve(address)
        spec = {"clusterIP": cluster_ip, "ports": [{"port": port}]}
        service = manifest("v1", "Service", "on-the-host", "default", spec=spec)
        service["metadata"]["annotations"] = annotations
        subsets = [{"addresses": [{"ip": address}], "ports": [{"port": BACKEND_PORT}]}]
        endpoints = manifest("v1", "Endpoints", "on-the-host", "default", subsets=subsets)
        self.cluster.install([service, endpoints])
        eventually("the host answers there", lambda: self.reaches("pod", HOSTS_SERVICE))

    def is_open(self, port: int) -> bool:
        """To a load balancer."""
        connect = f"</dev/tcp/{self.cluster.address(self.node)}/{port}"
        return not self.outside.run("timeout", "5", "bash", "-c", connect, check=False).returncode

    def has_kube_proxys_rules(self) -> bool:
        """Not by IPVS's services, which may be kube-router's."""
        show = "iptables-nft-save -t nat; iptables-legacy-save; nft list tables"
        shown = "".join(it.sh(show) for it in [self.node, *self.other_guests])
        return "-A KUBE-SERVICES" in shown or "table ip kube-proxy" in shown

    def play(
        self, name: str, fails: bool = False, on: str = "node1", **variables: Any
    ) -> tuple[str, Object]:
        """What the playbook printed, and its report on the node."""
        report = self.cluster.lab.folder / "report.json"
        limit = [f"--limit={on}"] * (len(self.cluster.nodes) > 1 + len(self.other_guests))
        said = self._play(name, fails, *limit, unproxy_report=str(report), **variables)
        return said, json.loads(report.read_text())["nodes"][on]

    def check(self, name: str, fails: bool = False) -> str:
        return self._play(name, fails, "--check")

    def _play(self, name: str, fails: bool, *flags: str, **variables: Any) -> str:
        variables["unproxy_wait_timeout"] = 300
        done = self.cluster.playbook(f"unproxy.kube.{name}", *flags, **variables)
        with open(self.cluster.lab.folder / "playbooks.log", "a") as log:
            log.write(done.stdout)
        assert done.returncode == (2 if fails else 0), done.stdout[-4000:]
        for guest in [self.node, *self.other_guests]:
            assert "unproxy-hold" not in guest.sh("nft list tables")
        return " ".join(done.stdout.split())

    def harm(self) -> dict[str, Seen]:
        """By change. It is judged at the end, so that one run gives every figure."""
        return {
            change: it
            for change, it in self.judged.items()
            if it.failed or it.broken or it.intrusions
        }

    @contextmanager
    def watched(
        self, change: str, is_judged: bool = True, may_wait: bool = False
    ) -> Iterator[None]:
        """Prints what the clients saw during the block."""
        pod, seen = self.cluster.pod(self.node), Seen()
        ways: dict[str, tuple[Host, tuple[str, int]]] = {
            "pod to the node's pod": (pod, GUARDED_SERVICE),
            "pod": (pod, WEB_SERVICE),
            "host": (self.node, WEB_SERVICE),
            "outside": (self.outside, (self.cluster.address(self.node), NODE_PORT)),
        }
        for guest in self.other_guests:
            ways |= {
                f"pod of {guest.name}": (self.cluster.pod(guest), GUARDED_SERVICE),
                guest.name: (guest, GUARDED_SERVICE),
                f"outside by {guest.name}": (
                    self.outside,
                    (self.cluster.address(guest), NODE_PORT),
                ),
            }
        with ThreadPoolExecutor(len(ways)) as threads:
            clients = list(
                threads.map(lambda way: traffic.Client(way[0], way[1], may_wait), ways.values())
            )
            watcher = self._start_watcher()
            try:
                yield
                time.sleep(2)
            finally:
                outcomes = list(threads.map(traffic.Client.stop, clients))
                watched = json.loads(watcher.communicate()[0])
        for name, it in zip(ways, outcomes, strict=True):
            assert it.attempts > 10
            seen.opened += it.attempts
            seen.late += it.late
            seen.failed |= {name: sum(it.failures)} if any(it.failures) else {}
            seen.broken += [f"TCP from {name}"] * (not it.open_connection_survived)
        seen.broken += [f"UDP from {name}" for name in watched["silent"]]
        seen.intrusions = watched["intrusions"]
        if is_judged:
            self.judged[change] = seen
        print(f"\n{change}: {seen}", flush=True)

    def _start_watcher(self) -> subprocess.Popen[bytes]:
        words = [*PYTHON, "-m", "trials.watcher", DNS_SERVICE[0], *map(str, GUARDED_SERVICE)]
        watcher = self.node.start(*words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert watcher.stdout
        assert watcher.stdout.readline() == b"connected\n"
        return watcher


@contextmanager
def scene(mode: str, name: str, size: int = 1, guests: int = 1) -> Iterator[Scene]:
    """The lab's logs are saved under that name. Only the guests have the plugin."""
    with Lab() as lab:
        try:
            yield Scene(lab, mode, size, guests)
        finally:
            (LOGS / name).mkdir(parents=True, exist_ok=True)
            for log in lab.folder.glob("*.log"):
                shutil.copy(log, LOGS / name)


def _in_pod(name: str) -> list[str]:
    return ["nsenter", f"--net=/run/netns/{name}"]


def _guarded_service() -> list[Object]:
    """Its endpoint is the pod `server`, which of the pods only `pod` may reach."""
    tcp, udp = {"name": "tcp"}, {"name": "udp", "protocol": "UDP"}
    ports = [{**tcp, "port": GUARDED_SERVICE[1], "nodePort": NODE_PORT}, {**udp, "port": 53}]
    spec = {"type": "NodePort", "clusterIP": GUARDED_SERVICE[0], "ports": ports}
    endpoint = {"ip": PODS["server"], "nodeName": "node1"}
    behind = [{**it, "port": BACKEND_PORT} for it in (tcp, udp)]
    subsets = [{"addresses": [endpoint], "ports": behind}]
    hosts = [{"ipBlock": {"cidr": it}} for it in (HOSTS, SECOND_NODES_TUNNEL)]
    allowed = [{"podSelector": {"matchLabels": {"app": "pod"}}}, *hosts]
    policy = {"podSelector": {"matchLabels": {"app": "server"}}, "ingress": [{"from": allowed}]}
    return [
        manifest("v1", "Service", "guarded", "default", spec=spec),
        manifest("v1", "Endpoints", "guarded", "default", subsets=subsets),
        manifest("networking.k8s.io/v1", "NetworkPolicy", "guarded", "default", spec=policy),
    ]
