"""The real plugins' agents on a lab's guests, with their published manifests as the API objects.

The programs come from the folder that UNPROXY_PLUGINS names. docs/development/trials.md lists them.
"""

import os
import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from lab.api import PORT, ApiError, Object, eventually, path, path_of
from lab.cluster import Cluster
from lab.control_plane import ADDRESS
from lab.faults import write_kubeconfig
from lab.guest_node import GuestHost
from lab.hosts import Host, LabError
from lab.kubelet import ONLY_READY
from lab.replacements import config_map, manifest

CALICO = "crd.projectcalico.org/v1"
# What calico-node's image and start-up give Felix. Its XDP programs are only for host endpoints.
FELIX_VARIABLES = {
    "FELIX_DATASTORETYPE": "kubernetes",
    "FELIX_LOGFILEPATH": "none",
    "FELIX_LOGSEVERITYSYS": "none",
    "FELIX_USAGEREPORTINGENABLED": "false",
    "FELIX_XDPENABLED": "false",
}
# Felix may have made these mounts already, to clean up after an earlier eBPF data plane.
FOR_EBPF = """
mountpoint -q /sys/fs/bpf || mount -t bpf bpf /sys/fs/bpf
mkdir -p /usr/lib/calico /run/calico/cgroup
mountpoint -q /run/calico/cgroup || mount -t cgroup2 none /run/calico/cgroup
ln -s "$1" /usr/lib/calico/bpf
ln -s "$2" /run/lab/bin/bpftool
"""


def supplied(name: str) -> Path:
    folder = os.environ.get("UNPROXY_PLUGINS")
    if not folder:
        raise LabError("set UNPROXY_PLUGINS to the plugins' folder; see docs/development/trials.md")
    file = Path(folder, name).resolve()
    if not file.exists():
        raise LabError(f"{file} is missing; docs/development/trials.md says what belongs there")
    return file


class Agent:
    """Runs a DaemonSet's program on each guest: again when it exits, and anew for each new pod."""

    def __init__(self, cluster: Cluster, daemon_set: str) -> None:
        self.cluster, self.daemon_set = cluster, daemon_set
        self.nodes = [it for it in cluster.nodes if isinstance(it, GuestHost)]
        self._ready: set[str] = set()
        self._ends = threading.Event()

    def command(self, node: Host, container: Object) -> list[str]:
        raise NotImplementedError

    def syncs(self, node: Host) -> int:
        """How many of its starts have written their rules."""
        raise NotImplementedError

    def await_ready(self) -> None:
        eventually(
            f"{self.daemon_set} has synced", lambda: len(self._ready) == len(self.nodes), 600
        )
        self.cluster.await_rollout(self.daemon_set)

    def log(self, node: Host) -> Path:
        return self.cluster.lab.folder / f"{self.daemon_set}-{node.name}.log"

    def said(self, node: Host, phrase: str) -> int:
        return self.log(node).read_text(errors="replace").count(phrase)

    def kubeconfig(self) -> str:
        """With the rights that the manifest gives the agent."""
        request = {"spec": {"expirationSeconds": 86400}}
        account = f"{path('ServiceAccount', self.daemon_set)}/token"
        token = self.cluster.api.request("POST", account, request)["status"]["token"]
        admin = yaml.safe_load((self.cluster.control.files / "admin.conf").read_text())
        file = self.cluster.lab.folder / f"{self.daemon_set}.conf"
        write_kubeconfig(file, admin["clusters"][0]["cluster"], {"token": token})
        for node in self.nodes:
            node.write("/run/agent/kubeconfig", file.read_text())
        return "/run/agent/kubeconfig"

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = [threading.Thread(target=self._supervise, args=[it]) for it in self.nodes]
        for node, thread in zip(self.nodes, threads, strict=True):
            self.log(node).touch()
            thread.start()
        try:
            self.await_ready()
            yield
        finally:
            self._ends.set()
            for thread in threads:
                thread.join()

    def _pod(self, node: Host) -> Object | None:
        pod: Object | None = self.cluster.pods(self.daemon_set).get(node.name)
        return pod if pod and "deletionTimestamp" not in pod["metadata"] else None

    def _supervise(self, node: Host) -> None:
        while not self._ends.wait(0.5):
            if pod := self._pod(node):
                self._run(node, pod)

    def _run(self, node: Host, pod: Object) -> None:
        container, uid = pod["spec"]["containers"][0], pod["metadata"]["uid"]
        command = ["env", f"PATH=/run/lab/bin:{os.environ['PATH']}", *self.command(node, container)]
        earlier_syncs = self.syncs(node)
        with open(self.log(node), "ab") as log:
            process = node.start(*command, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None and not self._ends.wait(1):
            if (self._pod(node) or {}).get("metadata", {}).get("uid") != uid:
                break
            if node.name not in self._ready and self.syncs(node) > earlier_syncs:
                ready = {"annotations": {ONLY_READY: f"{container['name']} {uid}"}}
                self.cluster.api.patch(path("Node", node.name), {"metadata": ready})
                self._ready.add(node.name)
        self._ready.discard(node.name)
        process.terminate()
        process.wait()


def _published(name: str) -> list[Object]:
    return [it for it in yaml.safe_load_all(supplied(name).read_text()) if it]


def _create_once_served(cluster: Cluster, custom: Object) -> None:
    def is_created() -> bool:
        try:
            return bool(cluster.api.create(custom))
        except ApiError as error:
            if error.status != 404:
                raise
            return False

    eventually(f"{path_of(custom)} can be created", is_created)


def _block(node: Host, cidr: str) -> Object:
    """What Calico's IPAM, which does not run, would have given the node."""
    owner = {"cidr": cidr, "affinity": f"host:{node.name}", "strictAffinity": False}
    addresses = {"allocations": [None] * 64, "unallocated": [*range(64)], "attributes": []}
    return manifest(CALICO, "IPAMBlock", re.sub("[./]", "-", cidr), spec=owner | addresses)


class Felix(Agent):
    """Felix alone. Two guests are joined by VXLAN; otherwise the lab's routes stand in for BIRD."""

    def __init__(self, cluster: Cluster, variable: str | None = None, **settings: object) -> None:
        """`variable` is a value for FELIX_NFTABLESMODE, which Kubespray adds to the manifest."""
        super().__init__(cluster, "calico-node")
        self.program = supplied("calico-felix")
        for guest in self.nodes:
            guest.run("mkdir", "-p", "/run/calico")
        address = {"KUBERNETES_SERVICE_HOST": ADDRESS, "KUBERNETES_SERVICE_PORT": str(PORT)}
        cluster.install([config_map("kubernetes-services-endpoint", address)])
        objects = [it for it in _published("calico.yaml") if it["kind"] != "Deployment"]
        for daemon_set in (it for it in objects if variable and it["kind"] == "DaemonSet"):
            given = daemon_set["spec"]["template"]["spec"]["containers"][0]["env"]
            given.append({"name": "FELIX_NFTABLESMODE", "value": variable})
        cluster.install(objects)
        pool, has_tunnel = {"cidr": "10.244.0.0/16"}, len(self.nodes) > 1
        if has_tunnel:
            pool |= {"vxlanMode": "Always", "ipipMode": "Never"}
        for number, node in enumerate(cluster.nodes, 1):
            own = {"projectcalico.org/IPv4Address": f"{cluster.address(node)}/24"}
            if has_tunnel:
                own["projectcalico.org/IPv4VXLANTunnelAddr"] = f"10.244.{number}.1"
                _create_once_served(cluster, _block(node, f"10.244.{number}.0/26"))
            cluster.api.patch(path("Node", node.name), {"metadata": {"annotations": own}})
        for kind, spec in {
            "ClusterInformation": {"datastoreReady": True},
            "IPPool": pool,
            "FelixConfiguration": settings,
        }.items():
            _create_once_served(cluster, manifest(CALICO, kind, "default", spec=spec))
        self.config = self.kubeconfig()

    def turn_ebpf_on(self, **settings: object) -> None:
        for node in self.nodes:
            node.sh(FOR_EBPF, supplied("calico-bpf"), supplied("bpftool"))
        syncs = [(it, self.syncs(it)) for it in self.nodes]
        stored = path("FelixConfiguration", "default", "", CALICO)
        self.cluster.api.patch(stored, {"spec": {"bpfEnabled": True, **settings}})
        eventually(
            "Felix has restarted", lambda: all(self.syncs(it) > count for it, count in syncs), 600
        )
        self.await_ready()

    def command(self, node: Host, container: Object) -> list[str]:
        given = {it["name"]: it["value"] for it in container["env"] if "value" in it}
        own = {"KUBECONFIG": self.config, "FELIX_FELIXHOSTNAME": node.name}
        return [*map("=".join, (given | FELIX_VARIABLES | own).items()), str(self.program)]

    def syncs(self, node: Host) -> int:
        return self.said(node, "Completed first update to dataplane")


class KubeRouter(Agent):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster, "kube-router")
        self.program = supplied("kube-router")
        (node,) = self.nodes
        cluster.api.patch(path("Node", node.name), {"spec": {"podCIDR": "10.244.1.0/24"}})
        objects = _published("kubeadm-kuberouter-all-features.yaml")
        cluster.install(objects)
        (cni,) = (it["data"]["cni-conf.json"] for it in objects if it["kind"] == "ConfigMap")
        node.write("/etc/cni/net.d/10-kuberouter.conflist", cni)
        self.config = self.kubeconfig()

    def command(self, node: Host, container: Object) -> list[str]:
        given = [f"{it['name']}={it['value']}" for it in container["env"] if "value" in it]
        flags = [*container["args"], f"--kubeconfig={self.config}"]
        return [*given, f"NODE_NAME={node.name}", str(self.program), *flags]

    def syncs(self, node: Host) -> int:
        return self.said(node, "Starting network policy controller full sync goroutine")
