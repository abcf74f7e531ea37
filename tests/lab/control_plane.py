"""Real etcd, API server, controller manager and scheduler, set up by real kubeadm phases."""

import json
import secrets
import subprocess
import sys
from pathlib import Path

from lab import tools
from lab.api import Api, eventually
from lab.hosts import Lab

HOST = "control"
ADDRESS = "192.168.77.1"
ADDRESS6 = "fd00:77::1"
SERVICE_CIDR = "10.96.0.0/16"
SERVICE_CIDR6 = "fd00:96::/112"
PKI = "/etc/kubernetes/pki"
CONTROLLERS = (
    "daemonset,garbagecollector,serviceaccount,endpointslicemirroring,replicaset,disruption"
)


class ControlPlane:
    def __init__(self, lab: Lab) -> None:
        self.lab, self.host = lab, lab.host(HOST)
        self.files = Path(f"/proc/{self.host.pid}/root/etc/kubernetes")
        self.kubeadm_config = lab.folder / "kubeadm.yml"

    def api(self) -> Api:
        token = (self.files / "tokens.csv").read_text().partition(",")[0]
        return Api(self.host, ADDRESS, self.files / "pki/ca.crt", token)

    def start(self, mode: str, dual_stack: bool = False) -> None:
        ranges = {"serviceSubnet": SERVICE_CIDR, "podSubnet": "10.244.0.0/16"}
        if dual_stack:
            ranges["serviceSubnet"] += f",{SERVICE_CIDR6}"
            ranges["podSubnet"] += ",fd00:244::/56"
        documents = map(json.dumps, _kubeadm_config(mode, ranges))
        self.kubeadm_config.write_text("\n---\n".join(documents))
        self.kubeadm("certs", "all")
        self.kubeadm("kubeconfig", "all")
        (self.files / "tokens.csv").write_text(f"{secrets.token_hex()},lab,lab,system:masters\n")
        # /run is the host's own memory, so etcd waits for no disk.
        self.daemon("etcd", "etcd", "--data-dir=/run/etcd", "--election-timeout=500")
        self._component(
            "kube-apiserver",
            f"--advertise-address={ADDRESS}",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--service-cluster-ip-range={ranges['serviceSubnet']}",
            "--authorization-mode=Node,RBAC",
            "--allow-privileged",
            "--token-auth-file=/etc/kubernetes/tokens.csv",
            f"--client-ca-file={PKI}/ca.crt",
            f"--tls-cert-file={PKI}/apiserver.crt",
            f"--tls-private-key-file={PKI}/apiserver.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={PKI}/sa.pub",
            f"--service-account-signing-key-file={PKI}/sa.key",
            # Debian's etcd is too old to tell the cache how far it has got.
            "--watch-cache=false",
        )
        eventually("the API server is ready", self.api().is_ready)
        client = ["--kubeconfig=/etc/kubernetes/super-admin.conf", "--kube-api-qps=500"]
        alone = ["--leader-elect=false", "--secure-port=0"]
        self._component("kube-controller-manager", *client, *alone, f"--controllers={CONTROLLERS}")
        self._component("kube-scheduler", *client, *alone)
        self.kubeadm("upload-config", "kubeadm")

    def kubeadm(self, *phase: str) -> None:
        config = f"--config={self.kubeadm_config}"
        self.host.run(tools.kubernetes("kubeadm"), "init", "phase", *phase, config, timeout=900)

    def daemon(self, name: str, *command: str | Path) -> None:
        """Ends with the lab, and logs to NAME.log in its folder."""
        with open(self.lab.folder / f"{name}.log", "ab") as log:
            words = self.host.command("setsid", "--fork", *command)
            subprocess.run(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)

    def script(self, module: str, *arguments: str) -> None:
        python = ["env", f"PYTHONPATH={tools.ROOT / 'tests'}", sys.executable]
        self.daemon(module, *python, "-m", f"lab.{module}", *arguments)

    def _component(self, name: str, *flags: str) -> None:
        # Memory is cheap here, and processor time is not.
        self.daemon(name, "env", "GOGC=400", tools.kubernetes(name), *flags)


def _kubeadm_config(mode: str, ranges: dict[str, str]) -> list[dict[str, object]]:
    return [
        {
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": ADDRESS},
            "nodeRegistration": {"name": "node1", "criSocket": "unix:///run/none.sock"},
        },
        {
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "ClusterConfiguration",
            "kubernetesVersion": tools.KUBERNETES,
            "encryptionAlgorithm": "ECDSA-P256",
            "networking": ranges,
        },
        {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": mode,
            # Anything else would change settings of the whole machine.
            "conntrack": {"maxPerCore": 0},
            "oomScoreAdj": 0,
            "metricsBindAddress": "0.0.0.0:10249",
            "ipvs": {"excludeCIDRs": ["192.168.77.200/32"]},
        },
    ]
