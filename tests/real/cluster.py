"""Two sealed nodes, on which kubeadm makes a cluster. `lan` is their switch, and leads nowhere."""

import json
import secrets
import subprocess
import time
from pathlib import Path
from typing import Any

from lab import tools
from lab.api import Object, eventually
from lab.cluster import run_playbook
from lab.control_plane import ADDRESS
from lab.hosts import Host, Lab, LabError, connect
from real import configs, images, isolation, sealed

GATEWAY = "192.168.77.254"
ADDRESSES = {"node1": ADDRESS, "node2": "192.168.77.2"}
LOGS = tools.ROOT / "target/real-cluster-logs"

# As its systemd unit does, it waits for kubeadm's files and starts again whenever it ends.
KUBELET = """
cd /var/lib/kubelet
while sleep 1; do
  [ -s config.yaml ] && [ -s kubeadm-flags.env ] || continue
  . ./kubeadm-flags.env
  kubelet --config="$PWD/config.yaml" --kubeconfig=/etc/kubernetes/kubelet.conf \\
    --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS
done
"""


def say(text: str) -> None:
    print(time.strftime("%T"), text, flush=True)


class RealCluster:
    def __init__(self, lab: Lab) -> None:
        """Makes the hosts. Neither containerd nor kubelet runs until `start`."""
        images.unpack_runtime()
        (lab.folder / "images").mkdir(parents=True)
        shared = {
            "/opt/images": lab.folder / "images",
            "/opt/kubernetes": tools.kubernetes("kubelet").resolve().parent,
            "/opt/runtime": images.RUNTIME,
            "/opt/tests": tools.ROOT / "tests",
        }
        self.lab, self.lan = lab, lab.add("lan")
        self.lan.sh(f"""
            ip link add lan address 02:00:00:00:77:fe up type bridge
            ip address add {GATEWAY}/24 dev lan
            sysctl -qw net.ipv4.ip_forward=0
        """)
        self.nodes = [sealed.add(lab, name, shared) for name in ADDRESSES]
        for number, node in enumerate(self.nodes, 1):
            self._cable(node, number)

    def _cable(self, node: Host, number: int) -> None:
        connect(self.lan, node.name, node, "eth0")
        self.lan.run("ip", "link", "set", node.name, "master", "lan")
        node.sh(f"""
            ip address add {ADDRESSES[node.name]}/24 dev eth0
            ip route add default via {GATEWAY}
            sysctl -qw net.ipv4.ip_forward=1
            echo {ADDRESSES[node.name]} {node.name} >>/etc/hosts
        """)
        for other, address in enumerate(ADDRESSES.values(), 1):
            if other != number:
                node.sh(f"ip route add 10.244.{other}.0/24 via {address}")
        node.write("/etc/cni/net.d/10-pods.conflist", json.dumps(configs.network(number)))
        node.write("/etc/containerd/config.toml", configs.CONTAINERD)
        node.write("/root/patches/etcd+strategic.json", json.dumps(configs.ETCD_PATCH))

    def start(self) -> None:
        say("building the images")
        images.build(self.lab.folder / "images")
        for node in self.nodes:
            if leaks := isolation.leaks(node):
                raise LabError(f"{node.name} is not isolated: {'; '.join(leaks)}")
        token = f"{secrets.token_hex(3)}.{secrets.token_hex(8)}"
        first, *others = self.nodes
        self._set_up(first, "init", configs.first_node(token))
        for node in others:
            self._set_up(node, "join", configs.other_node(token))
        say("starting the pods")
        self.kubectl("wait", "nodes", "--all", "--for=condition=Ready", "--timeout=180s")
        self.await_rollout("kube-proxy")
        self.install(configs.workloads())

    def _set_up(self, node: Host, verb: str, config: list[Object]) -> None:
        say(f"{node.name}: starting containerd")
        _daemon(node, "containerd", "containerd")
        eventually(
            "containerd answers", lambda: not node.run("ctr", "version", check=False).returncode, 60
        )
        spare = [] if verb == "init" else ["etcd", *images.CONTROL_PLANE]
        for image in (self.lab.folder / "images").glob("*.tar"):
            if image.stem not in spare:
                node.run(
                    "ctr", "--namespace=k8s.io", "images", "import", f"/opt/images/{image.name}"
                )
        say(f"{node.name}: kubeadm {verb}")
        node.write("/root/kubeadm.yml", "\n---\n".join(map(json.dumps, config)))
        node.run("mkdir", "-p", "/var/lib/kubelet")
        _daemon(node, "kubelet", "sh", "-c", KUBELET)
        node.sh(f"kubeadm {verb} --config=/root/kubeadm.yml 2>&1 | tee /var/log/kubeadm.log")

    def kubectl(self, *words: str, **options: Any) -> str:
        admin = "--kubeconfig=/etc/kubernetes/admin.conf"
        return self.nodes[0].run("kubectl", admin, *words, **options).stdout

    def install(self, manifests: list[Object]) -> None:
        self.kubectl("apply", "--filename=-", input="\n".join(map(json.dumps, manifests)))
        for each in manifests:
            if each["kind"] == "DaemonSet":
                self.await_rollout(each["metadata"]["name"], each["metadata"]["namespace"])

    def await_rollout(self, name: str, namespace: str = "kube-system") -> None:
        where = f"--namespace={namespace}"
        self.kubectl("rollout", "status", where, f"daemonset/{name}", "--timeout=180s")

    def playbook(self, name: str, **variables: Any) -> subprocess.CompletedProcess[str]:
        first, *others = ADDRESSES
        groups = {"kube_control_plane": [first], "kube_node": others}
        done = run_playbook(name, self.lab.inventory(groups, **variables))
        print(done.stdout)
        return done

    def save_logs(self) -> None:
        """The nodes' own go with their memory."""
        overview = """
            timeout 20 kubectl --kubeconfig=/etc/kubernetes/admin.conf get pods,events -A -o wide
            ps -ef; nft list ruleset
        """
        LOGS.mkdir(parents=True, exist_ok=True)
        for node in self.nodes:
            state = node.run("sh", "-c", overview, check=False).stdout
            (LOGS / f"{node.name}.state").write_text(state)
            logs = Path(f"/proc/{node.pid}/root/var/log")
            for log in [*logs.glob("*.log"), *logs.glob("pods/*/*/*.log")]:
                name = "-".join([node.name, *log.relative_to(logs).parts])
                (LOGS / name).write_bytes(log.read_bytes())
        say(f"the nodes' logs are in {LOGS}")


def _daemon(node: Host, name: str, *command: str) -> None:
    node.sh(f'setsid --fork "$@" &>/var/log/{name}.log', *command)
