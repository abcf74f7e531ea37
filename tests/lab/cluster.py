"""A Kubernetes cluster on lab hosts, with the real control plane and the real kube-proxy.

kubelet and the network plugin are stand-ins. The host `control` has the control plane, the bridge
between the nodes and the server behind the Services. Each node has a pod's network namespace.
No link leads out of the lab.

    python -m lab.cluster create LAB plain      # kube-proxy alone, in iptables mode
    python -m lab.cluster create LAB replaced   # the stand-in for a replacement beside it
    python -m lab.cluster destroy LAB
"""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path
from typing import Any

from lab import control_plane, dataplane, guest_node, node_state, nodes, pod, replacements, tools
from lab.api import Object, eventually, path, path_of
from lab.control_plane import ADDRESS, ADDRESS6, SERVICE_CIDR, SERVICE_CIDR6, ControlPlane
from lab.dataplane import DNS_SERVICE, DNS_SERVICE6, WEB_SERVICE6
from lab.hosts import Host, Lab, connect
from lab.kubelet import is_ready
from lab.replacements import NODE_PORT, WEB_SERVICE, manifest
from lab.traffic import BACKEND_PORT

CRI_SOCKET = "kubeadm.alpha.kubernetes.io/cri-socket"
OWN_FIREWALL = "/run/firewall.before"

# An address that nothing translates is refused at once, which is quicker than a timeout.
# Without a MAC address of its own, the bridge's would change as hosts come and go.
NETWORK = f"""
sysctl -qw net.ipv6.conf.default.accept_dad=0
ip link add lan address 02:00:00:00:77:01 up type bridge
ip address add {ADDRESS}/24 dev lan
ip address add {ADDRESS6}/64 dev lan nodad
ip route add unreachable {SERVICE_CIDR}
sysctl -qw net.ipv4.{{ip_forward=1,icmp_ratemask=0}}
sysctl -qw net.ipv6.{{conf.all.forwarding=1,icmp.ratelimit=0}}
nft -f - <<< 'table inet lab {{
  chain refuse {{ meta l4proto tcp reject with tcp reset; reject; }}
  chain in {{
    type filter hook prerouting priority 0
    ip daddr {SERVICE_CIDR} jump refuse
    ip6 daddr {SERVICE_CIDR6} jump refuse
  }}
}}'
"""


class Cluster:
    def __init__(self, lab: Lab) -> None:
        """The cluster that `create` made in this lab, perhaps in another process."""
        self.lab, self.control = lab, ControlPlane(lab)
        self.api = self.control.api()
        self.nodes = [host for host in lab.hosts() if host.name.startswith("node")]

    @classmethod
    def create(
        cls,
        lab: Lab,
        mode: str = "iptables",
        size: int = 3,
        guest: bool = False,
        dual_stack: bool = False,
        guest_count: int = 1,
        systemd: bool = False,
    ) -> "Cluster":
        """Every second node uses the legacy iptables backend. The first ones may be guests."""
        lab.add(control_plane.HOST).sh(NETWORK)
        control = ControlPlane(lab)
        control.start(mode, dual_stack)
        for address in [ADDRESS, ADDRESS6][: 1 + dual_stack]:
            control.script("traffic", "serve", address)
        control.script("kubelet", lab.name)
        cluster = cls(lab)
        for number in range(1, size + 1):
            backend = "nft" if number % 2 else "legacy"
            is_guest = guest and number <= guest_count
            host = cluster.add_host(f"node{number}", backend, is_guest, systemd)
            address6 = cluster._add_ipv6(host) if dual_stack else ""
            cluster.register(host.name, cluster.address(host), address6=address6)
            pod.start(lab, host, number, [cluster.address(host), address6][: 1 + dual_stack])
            cluster.nodes.append(host)
        admin = "admin.conf"
        cluster.nodes[0].write(f"/etc/kubernetes/{admin}", (control.files / admin).read_text())
        for service in _services(dual_stack):
            cluster.api.create(service)
        control.kubeadm("addon", "kube-proxy")
        cluster.await_kube_proxy(mode)
        return cluster

    def add_host(self, name: str, backend: str, guest: bool = False, systemd: bool = False) -> Host:
        """A host on the cluster's network, with a firewall of its own."""
        address = f"192.168.77.{11 + len(list(self.lab.folder.glob('*.address')))}"
        (self.lab.folder / f"{name}.address").write_text(address)
        if guest:
            host = guest_node.boot(self.control, name, address, systemd)
        else:
            host = self.lab.add(name)
            connect(host, "eth0", self.control.host, f"port{host.pid}")
            self.control.host.run("ip", "link", "set", f"port{host.pid}", "master", "lan")
            host.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
        host.sh(f"ip route replace default via {ADDRESS}; echo 1 >/proc/sys/net/ipv4/ip_forward")
        node_state.install_own_firewall(host, backend)
        host.sh(f'"$1" >{OWN_FIREWALL}', nodes.SHOW_FIREWALL)
        return host

    def _add_ipv6(self, host: Host) -> str:
        address = f"fd00:77::{self.address(host).rpartition('.')[2]}"
        host.sh(f"""
            ip address add {address}/64 dev eth0 nodad
            ip route add default via {ADDRESS6}
            echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
        """)
        return address

    def pod(self, host: Host) -> Host:
        """The network namespace of the one pod on a node that has its own."""
        return pod.of(self.lab, host)

    def address(self, host: Host) -> str:
        return (self.lab.folder / f"{host.name}.address").read_text()

    def own_state(self, host: Host) -> list[str]:
        """What the host had before kube-proxy first ran there."""
        return host.run("cat", OWN_FIREWALL).stdout.splitlines()

    def state(self, host: Host) -> list[str]:
        """What the host has now, the stand-in dataplane aside."""
        show = '"$1" | sed -E "/^table ip6? stand-in/,/^}/d"'
        return node_state.sort_service_rules(host.sh(show, nodes.SHOW_FIREWALL).splitlines())

    def register(
        self, name: str, address: str, labels: Object | None = None, address6: str = ""
    ) -> None:
        status: Object = {
            "addresses": [
                {"type": "InternalIP", "address": it} for it in (address, address6) if it
            ],
            "capacity": {"cpu": "2", "memory": "4Gi", "pods": "110"},
            "conditions": [{"type": "Ready", "status": "True"}],
            "nodeInfo": {"kernelVersion": os.uname().release, "kubeletVersion": "stand-in"},
        }
        for host in (it for it in self.lab.hosts() if it.name == name):
            ids = {"bootID": "/proc/sys/kernel/random/boot_id", "machineID": "/etc/machine-id"}
            for key, file in ids.items():
                status["nodeInfo"][key] = host.run("cat", file, check=False).stdout.strip()
        node = manifest("v1", "Node", name, status=status)
        node["metadata"]["labels"] = {"kubernetes.io/os": "linux", "kubernetes.io/hostname": name}
        node["metadata"]["labels"] |= labels or {}
        node["metadata"]["annotations"] = {CRI_SOCKET: "unix:///run/none.sock"}
        self.api.create(node)
        self.api.patch(path("Node", name), {"spec": {"taints": None}})

    def set_ready(self, name: str, ready: bool) -> None:
        condition = {"type": "Ready", "status": "True" if ready else "Unknown"}
        self.api.patch(f"{path('Node', name)}/status", {"status": {"conditions": [condition]}})

    def pods(self, daemon_set: str = "kube-proxy", namespace: str = "kube-system") -> Object:
        """A DaemonSet's pods by node."""
        return {
            each["spec"].get("nodeName"): each
            for each in self.api.items(path("Pod", namespace=namespace))
            for owner in each["metadata"].get("ownerReferences", [])
            if owner["name"] == daemon_set
        }

    def await_rollout(self, daemon_set: str, namespace: str = "kube-system") -> None:
        def is_done() -> bool:
            found = self.api.get(path("DaemonSet", daemon_set, namespace))
            status, pods = found["status"], self.pods(daemon_set, namespace).values()
            serving = [
                it for it in pods if is_ready(it) and "deletionTimestamp" not in it["metadata"]
            ]
            counts = {
                status.get(it, 0) for it in ("desiredNumberScheduled", "updatedNumberScheduled")
            }
            seen = status.get("observedGeneration") == found["metadata"]["generation"]
            return seen and counts == {len(serving)}

        eventually(f"{daemon_set} is rolled out", is_done)

    def await_kube_proxy(self, mode: str) -> None:
        self.await_rollout("kube-proxy")
        eventually(
            f"kube-proxy has synced in {mode} mode",
            lambda: all(
                node_state.synced_mode(self.control.host, self.address(host)) == mode
                for host in self.nodes
            ),
        )

    def await_deleted_services(self) -> None:
        """kube-proxy syncs at most once a second, so a Service's iptables rules outlive it."""
        listed = (it["metadata"] for it in self.api.items(path("Service", namespace="")))
        existing = {f"{it['namespace']}/{it['name']}" for it in listed}
        eventually(
            "no node has a rule of a deleted Service",
            lambda: all(node_state.services_in(self.state(it)) <= existing for it in self.nodes),
        )

    def install(self, manifests: list[Object]) -> None:
        """Creates the objects, and waits for the pods of those that are DaemonSets."""
        for each in manifests:
            self.api.create(each)
        for each in manifests:
            if each["kind"] == "DaemonSet":
                self.await_rollout(each["metadata"]["name"], each["metadata"]["namespace"])

    def uninstall(self, manifests: list[Object]) -> None:
        for each in manifests:
            self.api.delete(path_of(each))

    def install_replacement(self) -> None:
        """Objects shaped as Cilium's, and the stand-in dataplane on every node."""
        self.install(replacements.cilium())
        for host in self.nodes:
            dataplane.start(host)

    def module(self, name: str, host: Host | None = None, **arguments: Any) -> Object:
        """Runs a module's binary as Ansible would, by default on the node with the kubeconfig."""
        with self.start_module(name, host, **arguments) as process:
            result: Object = json.loads(process.communicate()[0])
        assert process.returncode == int(result.get("failed", False)), result
        return result

    def start_module(
        self, name: str, host: Host | None = None, **arguments: Any
    ) -> subprocess.Popen[str]:
        file = self.lab.folder / f"arguments-{secrets.token_hex(4)}"
        file.write_text(json.dumps(arguments))
        command = ("env", "-i", tools.binary(name), file)
        return (host or self.nodes[0]).start(*command, stdout=subprocess.PIPE, text=True)

    def inventory(self, **variables: Any) -> Path:
        first, *others = (host.name for host in self.nodes)
        groups = {"kube_control_plane": [first], "kube_node": others, "api": [control_plane.HOST]}
        return self.lab.inventory(groups, **variables)

    def playbook(
        self,
        name: str,
        *flags: str,
        core: str = tools.DEFAULT_CORE,
        inventory: Path | None = None,
        **variables: Any,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a playbook of the checkout, by its full name or its path."""
        return run_playbook(name, inventory or self.inventory(**variables), *flags, core=core)


def run_playbook(
    name: str, inventory: Path, *flags: str, core: str = tools.DEFAULT_CORE
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [str(tools.ansible(core=core)), f"--inventory={inventory}", name, *flags],
        env=tools.ansible_environment(core=core),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def _services(dual_stack: bool) -> list[Object]:
    """`web` with a node port, and `dns`, whose server echoes each datagram."""
    objects = []
    services: list[tuple[str, tuple[str, int], str, Object]] = [
        ("web", WEB_SERVICE, WEB_SERVICE6[0], {"protocol": "TCP", "nodePort": NODE_PORT}),
        ("dns", DNS_SERVICE, DNS_SERVICE6[0], {"protocol": "UDP"}),
    ]
    for name, (address, port), address6, extra in services:
        kind = "NodePort" if "nodePort" in extra else "ClusterIP"
        spec: Object = {"type": kind, "clusterIP": address, "ports": [{"port": port, **extra}]}
        if dual_stack:
            spec |= {"clusterIPs": [address, address6], "ipFamilyPolicy": "RequireDualStack"}
        ports = [{"port": BACKEND_PORT, "protocol": extra["protocol"]}]
        servers = [{"ip": it} for it in [ADDRESS, ADDRESS6][: 1 + dual_stack]]
        subsets = [{"addresses": servers, "ports": ports}]
        objects.append(manifest("v1", "Service", name, "default", spec=spec))
        objects.append(manifest("v1", "Endpoints", name, "default", subsets=subsets))
    return objects


def main() -> None:
    match sys.argv[1:]:
        case ["create", name, "plain" | "replaced" as state]:
            Lab(name).destroy()
            cluster = Cluster.create(Lab(name))
            if state == "replaced":
                cluster.install_replacement()
        case ["destroy", name]:
            Lab(name).destroy()
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
