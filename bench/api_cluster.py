"""A real API server that holds a large cluster's objects. No controller, kubelet or pod runs."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

from lab import control_plane, replacements
from lab.api import PORT, Object, path, path_of, socket_on
from lab.cluster import NETWORK
from lab.control_plane import ADDRESS, ControlPlane
from lab.hosts import Lab, LabError, connect
from lab.replacements import manifest, variables, workload

WRITERS = 3
STARTED = "2100-01-01T00:00:00Z"
"""After any change to the agents' settings."""
CONDITIONS = ["MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable", "Ready"]


class ApiServerAlone(ControlPlane):
    def _component(self, name: str, *flags: str) -> None:
        if name == "kube-apiserver":
            super()._component(name, *flags)


class LargeCluster:
    """Each Node has a pod of kube-proxy, of Cilium's stand-in and of a storage driver."""

    def __init__(self, lab: Lab) -> None:
        lab.add(control_plane.HOST).sh(NETWORK)
        control = ApiServerAlone(lab)
        control.start("iptables")
        control.kubeadm("addon", "kube-proxy")
        self.api = control.api()
        self.client = lab.add("client")
        connect(self.client, "eth0", control.host, "client")
        control.host.run("ip", "link", "set", "client", "master", "lan")
        self.client.run("ip", "address", "add", "192.168.77.2/24", "dev", "eth0")
        self.client.write("/etc/kubernetes/admin.conf", (control.files / "admin.conf").read_text())

        env = variables(**{f"SETTING_{n}": "x" * 40 for n in range(15)})
        agent = {"env": env + variables(KUBERNETES_SERVICE_HOST=ADDRESS)}
        account = manifest("v1", "ServiceAccount", "default", "kube-system")
        driver = workload("storage", {"name": "driver", "env": env})
        for each in [account, driver, *replacements.cilium(agent=agent)]:
            self.api.create(each)
        self.daemon_sets = self.api.items(path("DaemonSet"))

    def fill(self, size: int) -> None:
        shares = [range(n, size, WRITERS) for n in range(WRITERS)]
        with ThreadPoolExecutor(WRITERS) as pool:
            list(pool.map(self._add, shares))

    def _add(self, numbers: range) -> None:
        """Over one connection, since a handshake costs more than a write."""
        plain = socket_on(self.api.host)
        plain.connect((ADDRESS, PORT))
        connection = http.client.HTTPConnection(ADDRESS, PORT)
        connection.sock = self.api.tls.wrap_socket(plain, server_hostname=ADDRESS)

        def send(method: str, url: str, body: Object) -> None:
            kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
            headers = {"Authorization": f"Bearer {self.api.token}", "Content-Type": kind}
            connection.request(method, url, json.dumps(body).encode(), headers)
            reply = connection.getresponse()
            said = reply.read()
            if reply.status >= 400:
                raise LabError(f"{method} {url}: {said!r}")

        for number in numbers:
            send("POST", path("Node"), _node(number))
            for daemon_set in self.daemon_sets:
                pod = _pod(daemon_set, node_name(number))
                send("POST", path("Pod"), pod)
                send("PATCH", f"{path_of(pod)}/status", {"status": _status(pod)})
        connection.close()


def node_name(number: int) -> str:
    return f"node{number:04}"


def _conditions(kinds: list[str], true: str) -> list[Object]:
    times = {"lastTransitionTime": STARTED, "reason": "AsExpected", "message": "as it should be"}
    return [{"type": it, "status": str(true in it), **times} for it in kinds]


def _node(number: int) -> Object:
    name = node_name(number)
    names = [
        f"example.org/a-team/an-application@sha256:{'0' * 64}",
        "example.org/a-team/an-app:1.0",
    ]
    resources = {"cpu": "16", "memory": "64Gi", "pods": "110", "ephemeral-storage": "100Gi"}
    status = {
        "addresses": [
            {"type": "InternalIP", "address": f"10.0.{number // 250}.{number % 250 + 1}"},
            {"type": "Hostname", "address": name},
        ],
        "allocatable": resources,
        "capacity": resources,
        "conditions": _conditions(CONDITIONS, "Ready"),
        # kubelet lists 50.
        "images": [{"names": names + names[1:], "sizeBytes": 10**8}] * 50,
        "nodeInfo": {"kernelVersion": "6.12.0", "kubeletVersion": "v1.34.3", "osImage": "Debian"},
    }
    node = manifest("v1", "Node", name, status=status)
    labels = {f"example.org/label-{n}": "a-value" for n in range(10)}
    node["metadata"]["labels"] = {"kubernetes.io/os": "linux", **labels}
    node["metadata"]["annotations"] = {f"example.org/note-{n}": "x" * 60 for n in range(8)}
    return node


def _pod(daemon_set: Object, node: str) -> Object:
    own, template = daemon_set["metadata"], daemon_set["spec"]["template"]
    spec = {**template["spec"], "nodeName": node}
    pod = manifest("v1", "Pod", f"{own['name']}-{node}", "kube-system", spec=spec)
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "controller": True}
    pod["metadata"]["ownerReferences"] = [{**owner, "name": own["name"], "uid": own["uid"]}]
    pod["metadata"]["labels"] = {**template["metadata"]["labels"], "pod-template-generation": "1"}
    return pod


def _status(pod: Object) -> Object:
    def statuses(containers: list[Object], state: Object) -> list[Object]:
        shared = {"imageID": f"sha256:{'0' * 64}", "ready": True, "state": state}
        return [{"name": it["name"], "image": it["image"], **shared} for it in containers]

    ended = {"terminated": {"exitCode": 0, "startedAt": STARTED}}
    return {
        "phase": "Running",
        "startTime": STARTED,
        "conditions": _conditions(["Initialized", "PodScheduled", "ContainersReady", "Ready"], ""),
        "containerStatuses": statuses(
            pod["spec"]["containers"], {"running": {"startedAt": STARTED}}
        ),
        "initContainerStatuses": statuses(pod["spec"].get("initContainers", []), ended),
    }
