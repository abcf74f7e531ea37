"""What containerd, the network plugin and kubeadm are told, and what runs on the cluster."""

import json

from lab import tools
from lab.api import PORT, Object
from lab.control_plane import ADDRESS, SERVICE_CIDR
from lab.dataplane import DNS_SERVICE
from lab.replacements import NODE_PORT, WEB_SERVICE, config_map, manifest, workload
from lab.traffic import BACKEND_PORT
from real.images import ETCD_TAG, PAUSE, REGISTRY

HOST_PORT = 8081
KUBEADM = "kubeadm.k8s.io/v1beta4"

_UNUSED = [f"io.containerd.snapshotter.v1.{it}" for it in ("aufs", "btrfs", "devmapper", "zfs")]
CONTAINERD = f"""
version = 2
disabled_plugins = {json.dumps(_UNUSED)}

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "/opt/runtime/cni", conf_dir = "/etc/cni/net.d" }}
"""

# Debian's etcd has no /livez or /readyz.
_PROBES = {
    f"{it}Probe": {"httpGet": {"path": "/health"}} for it in ("liveness", "readiness", "startup")
}
ETCD_PATCH = {"spec": {"containers": [{"name": "etcd", **_PROBES}]}}

_REGISTRATION = {
    "ignorePreflightErrors": ["Mem", "NumCPU", "Swap", "SystemVerification"],
    "imagePullPolicy": "Never",
    "taints": [],
}


def network(number: int) -> Object:
    """The bridge has the name of a lab node's pod device, which the stand-in dataplane knows."""
    addresses = {"type": "host-local", "ranges": [[{"subnet": f"10.244.{number}.0/24"}]]}
    bridge = {"type": "bridge", "bridge": "pod", "isDefaultGateway": True, "hairpinMode": True}
    host_ports = {"type": "portmap", "capabilities": {"portMappings": True}}
    plugins = [bridge | {"ipam": addresses}, host_ports]
    return {"cniVersion": "1.0.0", "name": "pods", "plugins": plugins}


def first_node(token: str) -> list[Object]:
    alone = {"extraArgs": [{"name": "leader-elect", "value": "false"}]}
    signals = ("imagefs.available", "memory.available", "nodefs.available", "nodefs.inodesFree")
    return [
        {
            "apiVersion": KUBEADM,
            "kind": "InitConfiguration",
            "bootstrapTokens": [{"token": token}],
            "localAPIEndpoint": {"advertiseAddress": ADDRESS},
            "nodeRegistration": _REGISTRATION,
            "patches": {"directory": "/root/patches"},
            "skipPhases": ["addon/coredns"],
        },
        {
            "apiVersion": KUBEADM,
            "kind": "ClusterConfiguration",
            "kubernetesVersion": f"v{tools.KUBERNETES}",
            "imageRepository": REGISTRY,
            "encryptionAlgorithm": "ECDSA-P256",
            "networking": {"podSubnet": "10.244.0.0/16", "serviceSubnet": SERVICE_CIDR},
            "etcd": {"local": {"imageTag": ETCD_TAG}},
            "apiServer": {"extraArgs": [{"name": "watch-cache", "value": "false"}]},
            "controllerManager": alone,
            "scheduler": alone,
        },
        {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "cgroupfs",
            "evictionHard": dict.fromkeys(signals, "0%"),
            "failSwapOn": False,
            "imageGCHighThresholdPercent": 100,
            "localStorageCapacityIsolation": False,
            "maxOpenFiles": 20000,
            "oomScoreAdj": 0,
            "protectKernelDefaults": True,
            "resolvConf": "/etc/resolv.conf",
        },
        {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": "iptables",
            # Its privileged pod has a /proc of its own, where it could set the machine's limit.
            "conntrack": {"maxPerCore": 0},
            "oomScoreAdj": 0,
        },
    ]


def other_node(token: str) -> list[Object]:
    server = {"apiServerEndpoint": f"{ADDRESS}:{PORT}", "unsafeSkipCAVerification": True}
    discovery = {"bootstrapToken": server | {"token": token}}
    fields = {"discovery": discovery, "nodeRegistration": _REGISTRATION}
    return [{"apiVersion": KUBEADM, "kind": "JoinConfiguration", **fields}]


def _echo(name: str, address: str, ports: list[Object], **pod: object) -> Object:
    """The lab's server, on its node's Python."""
    folders = {"usr": "/usr", "tests": "/opt/tests"}
    container = {
        "name": "echo",
        "image": PAUSE,
        "command": ["/usr/bin/python3", "-m", "lab.traffic", "serve", address],
        "env": [{"name": "PYTHONPATH", "value": "/opt/tests"}, {"name": "HOME", "value": "/tmp"}],
        "ports": ports,
        "readinessProbe": {"tcpSocket": {"port": BACKEND_PORT}, "periodSeconds": 1},
        # With no share of its own it starves on a busy machine, which looks like lost packets.
        "resources": {"requests": {"cpu": "200m"}},
        "volumeMounts": [
            {"name": it, "mountPath": at, "readOnly": True} for it, at in folders.items()
        ],
    }
    pod["volumes"] = [{"name": it, "hostPath": {"path": at}} for it, at in folders.items()]
    return workload(name, container, "DaemonSet", "default", terminationGracePeriodSeconds=1, **pod)


def workloads() -> list[Object]:
    """The lab's Services with their server at the lab's address, and on each node a pod."""

    def service(name: str, kind: str, target: tuple[str, int], **port: object) -> Object:
        ports = [{"port": target[1], "targetPort": BACKEND_PORT, **port}]
        spec = {"type": kind, "clusterIP": target[0], "ports": ports}
        return manifest(
            "v1", "Service", name, "default", spec=spec | {"selector": {"k8s-app": "server"}}
        )

    host_port = [{"containerPort": BACKEND_PORT, "hostPort": HOST_PORT}]
    return [
        _echo("server", ADDRESS, [], nodeSelector={"kubernetes.io/hostname": "node1"}),
        _echo("host-port", "0.0.0.0", host_port, hostNetwork=False),
        service("web", "NodePort", WEB_SERVICE, nodePort=NODE_PORT),
        service("dns", "ClusterIP", DNS_SERVICE, protocol="UDP"),
    ]


def replacement() -> list[Object]:
    """A stand-in with Cilium's names, whose pods really run."""
    env = [{"name": "KUBERNETES_SERVICE_HOST", "value": ADDRESS}]
    agent = {"name": "cilium-agent", "image": PAUSE, "env": env}
    return [
        config_map("cilium-config", {"kube-proxy-replacement": "true"}),
        workload("cilium", agent, terminationGracePeriodSeconds=1),
    ]
