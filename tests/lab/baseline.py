"""What a lab cluster looks like to a test, and the way back to how it started."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import yaml

from lab import dataplane, replacements, tools
from lab.api import Object, eventually, path
from lab.cluster import Cluster
from lab.kubelet import FAILS

DAEMON_SET = path("DaemonSet", "kube-proxy")
CONFIG_MAP = path("ConfigMap", "kube-proxy")
ACCOUNT = path("ServiceAccount", "kube-proxy")
BINDING = path("ClusterRoleBinding", "kubeadm:node-proxier")
ROLES = [path("Role", "kube-proxy"), path("RoleBinding", "kube-proxy")]
ADDON = [ACCOUNT, BINDING, CONFIG_MAP, *ROLES, DAEMON_SET]
KUBEADM_CONFIG = path("ConfigMap", "kubeadm-config")
BACKUP = path("ConfigMap", "kube-proxy-backup")
INTERIM = [path("DaemonSet", "kube-proxy-switch"), path("ConfigMap", "kube-proxy-switch")]
LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/unproxy-rollout"

CUSTOM = [
    replacements.cilium_node_config("example", "true", None),
    replacements.felix("example", True),
    replacements.calico_installation(),
]


def objects(cluster: Cluster) -> dict[str, Object]:
    """Those of kubeadm's objects for kube-proxy that exist, without what the server adds."""
    found = {url: cluster.api.find(url) for url in [*ADDON, KUBEADM_CONFIG, *INTERIM]}
    return {url: _manifest(each) for url, each in found.items() if each}


def marks(cluster: Cluster) -> dict[str, str]:
    """How far a rollout is, by node."""
    return {
        node["metadata"]["name"]: value
        for node in cluster.api.items(path("Node"))
        for key, value in node["metadata"]["labels"].items()
        if "unproxy" in key
    }


def pod_uids(cluster: Cluster, daemon_set: str = "kube-proxy") -> dict[str, str]:
    return {node: pod["metadata"]["uid"] for node, pod in cluster.pods(daemon_set).items()}


def apply_patches(cluster: Cluster, file: Path) -> None:
    for url, patch in yaml.safe_load(file.read_text()).items():
        cluster.api.patch(url, patch)


@contextlib.contextmanager
def unchanged(cluster: Cluster) -> Iterator[None]:
    def look() -> object:
        return objects(cluster), marks(cluster), pod_uids(cluster), cluster.api.find(BACKUP)

    before = look()
    yield
    assert look() == before


class Baseline:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.api = cluster, cluster.api
        for example in CUSTOM:
            self.api.create(replacements.definition(example))
        self.objects = objects(cluster)
        self.others = eventually("the definitions are served", self._others)
        self.nodes = {node["metadata"]["name"]: node for node in self.api.items(path("Node"))}

    def restore(self) -> None:
        for url in self._others() - self.others:
            self.api.delete(url)
        self.api.delete(LEASE)
        self._restore_nodes()
        found = objects(self.cluster)
        if found != self.objects:
            # kube-proxy reads its ConfigMap only when it starts.
            for url in reversed(self.objects):
                self.api.delete(url)
            for pod in self.api.items(path("Pod")):
                self.api.delete(path("Pod", pod["metadata"]["name"]))
            eventually("the pods are gone", lambda: not self.api.items(path("Pod")))
            for manifest in self.objects.values():
                self.api.create(manifest)
        for pod in self.api.items(path("Pod", namespace="")):
            metadata = pod["metadata"]
            if not any(it["name"] == "kube-proxy" for it in metadata.get("ownerReferences", [])):
                url = path("Pod", metadata["name"], metadata["namespace"])
                self.api.delete(url, gracePeriodSeconds=0)
        for host in self.cluster.nodes:
            dataplane.stop(host)
            host.sh("iptables-nft -P FORWARD ACCEPT")
            # A run that a test has killed leaves its nodes listening.
            host.run(tools.binary("rollout_node"), "stop_listening=true")
        self.cluster.await_rollout("kube-proxy")

    def _restore_nodes(self) -> None:
        for host in self.cluster.nodes:
            if not self.api.find(path("Node", host.name)):
                self.cluster.register(host.name, self.cluster.address(host))
        for node in self.api.items(path("Node")):
            name, url = node["metadata"]["name"], path("Node", node["metadata"]["name"])
            if name not in self.nodes:
                self.api.delete(url)
                for pod in self.api.items(f"{path('Pod')}?fieldSelector=spec.nodeName={name}"):
                    self.api.delete(path("Pod", pod["metadata"]["name"]), gracePeriodSeconds=0)
            elif node["metadata"] != self.nodes[name]["metadata"]:
                labels = dict.fromkeys(node["metadata"]["labels"])
                labels |= self.nodes[name]["metadata"]["labels"]
                metadata = {"labels": labels, "annotations": {FAILS: None}}
                self.api.patch(url, {"metadata": metadata, "spec": {"unschedulable": None}})
                status = {"status": self.nodes[name]["status"]}
                self.nodes[name] = self.api.patch(f"{url}/status", status)

    def _others(self) -> set[str]:
        kinds = [(kind, "") for kind in ("DaemonSet", "Deployment", "ConfigMap")]
        found = set()
        for kind, version in kinds + [(it["kind"], it["apiVersion"]) for it in CUSTOM]:
            listed = self.api.find(path(kind, namespace="", version=version))
            if listed is None:
                return set()
            for metadata in (item["metadata"] for item in listed["items"]):
                found.add(path(kind, metadata["name"], metadata.get("namespace", ""), version))
        return found


def _manifest(found: Object) -> Object:
    metadata = {key: found["metadata"].get(key) for key in ("name", "namespace", "labels")}
    annotations = found["metadata"].get("annotations", {})
    annotations.pop("deprecated.daemonset.template.generation", None)
    metadata = {key: it for key, it in {**metadata, "annotations": annotations}.items() if it}
    return {**{key: it for key, it in found.items() if key != "status"}, "metadata": metadata}
