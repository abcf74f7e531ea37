"""Services and add-ons that a change may break, shaped after their published manifests."""

import contextlib
from collections.abc import Iterator
from typing import Any

import yaml

from lab.api import Object, eventually, path, path_of
from lab.cluster import Cluster
from lab.faults import write_kubeconfig
from lab.replacements import definition, manifest, variables, workload

DNS_ADDRESS = "10.96.0.10"
RBAC = "rbac.authorization.k8s.io/v1"


@contextlib.contextmanager
def installed(cluster: Cluster, manifests: list[Object]) -> Iterator[None]:
    """Objects of any kind, with their status. The definitions of custom kinds stay."""
    try:
        for each in manifests:
            _define(cluster, each)
        cluster.install(manifests)
        for each in manifests:
            if "status" in each:
                cluster.api.patch(f"{path_of(each)}/status", {"status": each["status"]})
        yield
    finally:
        cluster.uninstall(manifests)


def _define(cluster: Cluster, example: Object) -> None:
    everywhere = path(example["kind"], namespace="", version=example["apiVersion"])
    if not cluster.api.find(f"{everywhere}?limit=1"):
        cluster.api.create(definition(example))
        eventually("the definition is served", lambda: cluster.api.find(everywhere))


@contextlib.contextmanager
def reader(cluster: Cluster, *rules: Object) -> Iterator[str]:
    """The kubeconfig of a user who may do anything in kube-system, and elsewhere only this."""

    def grant(kind: str, namespace: str, granted: list[Object]) -> list[Object]:
        binding = {
            "roleRef": {"kind": kind, "name": "reader"},
            "subjects": [{"kind": "User", "name": "reader"}],
        }
        return [
            manifest(RBAC, kind, "reader", namespace, rules=granted),
            manifest(RBAC, f"{kind}Binding", "reader", namespace, **binding),
        ]

    everything = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}
    needed = [
        {**everything, "resources": ["nodes", "clusterrolebindings"]},
        {**everything, "resources": ["services"], "resourceNames": ["kubernetes"]},
    ]
    roles = grant("Role", "kube-system", [everything]) + grant("ClusterRole", "", [*needed, *rules])
    admin = yaml.safe_load((cluster.control.files / "admin.conf").read_text())
    user = {**admin["users"][0]["user"], "as": "reader"}
    file = cluster.lab.folder / "reader.conf"
    with installed(cluster, roles):
        for question in ({"resource": "nodes"}, {"resource": "pods", "namespace": "kube-system"}):
            _await_grant(cluster, {"verb": "list", **question})
        yield write_kubeconfig(file, admin["clusters"][0]["cluster"], user)


def _await_grant(cluster: Cluster, attributes: Object) -> None:
    url = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    review = {"spec": {"user": "reader", "resourceAttributes": attributes}}
    eventually("it applies", lambda: cluster.api.request("POST", url, review)["status"]["allowed"])


def service(
    name: str = "special",
    port: Object | None = None,
    metadata: Object | None = None,
    **spec: Any,
) -> Object:
    ports = [{"port": 80, **(port or {})}]
    made = manifest("v1", "Service", name, "default", spec={"ports": ports, **spec})
    made["metadata"] |= metadata or {}
    return made


def balanced(ingress: Object, metadata: Object | None = None, **spec: Any) -> Object:
    made = service(metadata=metadata, type="LoadBalancer", **spec)
    return {**made, "status": {"loadBalancer": {"ingress": [ingress]}}}


def node_local_dns(*flags: str, addresses: str = f"169.254.20.10,{DNS_ADDRESS}") -> Object:
    arguments = ["-localip", addresses, "-conf", "/etc/Corefile", *flags]
    return workload("node-local-dns", {"name": "node-cache", "args": arguments})


def local_redirect(name: str) -> Object:
    spec = {"redirectFrontend": {"serviceMatcher": {"serviceName": name, "namespace": "default"}}}
    return manifest("cilium.io/v2", "CiliumLocalRedirectPolicy", "dns", "kube-system", spec=spec)


def metallb(*advertisements: str) -> list[Object]:
    speaker = {"name": "speaker", "env": variables(METALLB_NODE_NAME="stand-in")}
    kinds = [manifest("metallb.io/v1beta1", it, "all", "default") for it in advertisements]
    return [*kinds, workload("speaker", speaker, namespace="default")]


def kube_vip(**values: str) -> Object:
    """As the mirror of a static pod."""
    container = {"name": "kube-vip", "image": "stand-in", "env": variables(**values)}
    spec = {"nodeName": "node1", "containers": [container], "terminationGracePeriodSeconds": 0}
    pod = manifest("v1", "Pod", "kube-vip-node1", "kube-system", spec=spec)
    pod["metadata"]["annotations"] = {"kubernetes.io/config.mirror": "0123"}
    return pod


def scraper(app: str) -> Object:
    metadata = {"namespace": "kube-system"}
    return service("scrape", metadata=metadata, clusterIP="None", selector={"k8s-app": app})


def pod_monitor(namespace: str) -> Object:
    spec = {
        "selector": {"matchLabels": {"k8s-app": "kube-proxy"}},
        "namespaceSelector": {"matchNames": [namespace]},
    }
    return manifest("monitoring.coreos.com/v1", "PodMonitor", "proxy", "default", spec=spec)
