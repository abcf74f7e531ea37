"""A call for a few nodes reads little of the others, and still knows what it must of them."""

import json
from urllib.parse import parse_qs, urlsplit

from lab.api import path
from lab.baseline import DAEMON_SET
from lab.faults import Relay
from lab.replacements import manifest, mounts


def test_a_batch_reads_only_its_own_nodes_pods(cluster, remove):
    cluster.install_replacement()
    seen = set()

    def rule(request):
        status, body = request.forward(request.url)
        if urlsplit(request.url).path.endswith("/pods"):
            seen.update(it["spec"]["nodeName"] for it in json.loads(body)["items"])
        return status, body

    with Relay(cluster, rule) as relay:
        result = remove(kubeconfig=relay.kubeconfig, nodes=["node1", "node2"], finished=True)
    assert (result["pending_nodes"], seen) == (["node3"], {"node1", "node2"})


def test_a_rollouts_later_batch_lists_no_other_node(cluster, remove_unchecked):
    remove_unchecked(nodes=["node1"], finished=True)
    variables = {"unproxy_node_name": "node2", "unproxy_skip_checks": ["probe", "replacement"]}
    host = {"name": "node2", "settings": {"variables": variables}, "results": {"before": {}}}
    host["spec"] = {"change": "remove", "status": {"state": "pending"}}
    lists = ("targets", "not_verified", "unknown", "spared", "guarded", "ways_to_the_same_pods")
    sample = {name: [] for name in lists} | {"size": {"service_ports": 0, "endpoints": 0}}
    call = {
        "stage": "begin",
        "operation": "remove",
        "id": "test",
        "run": {"operation": "remove", "samples": [sample]},
        "hosts": [host],
    }
    selectors = set()

    def rule(request):
        url = urlsplit(request.url)
        if url.path.endswith(("/pods", "/nodes")):
            selectors.update(parse_qs(url.query).get("fieldSelector", ["none"]))
        return request.forward(request.url)

    with Relay(cluster, rule) as relay:
        arguments = {"kubeconfig": relay.kubeconfig, "call": call, "_ansible_check_mode": True}
        assert cluster.module("rollout_cluster", **arguments)["changed"]
    assert selectors == {"metadata.name=node2", "spec.nodeName=node2"}


def test_a_pod_on_another_node_still_keeps_what_it_uses(cluster, remove_unchecked):
    spec = {"nodeName": "node3", "containers": [{"name": "a", "image": "stand-in"}]}
    user = manifest("v1", "Pod", "user", "kube-system", spec=spec)
    spec["volumes"] = mounts("kube-proxy")
    cluster.api.create(user)
    (kept,) = remove_unchecked(nodes=["node1"], _ansible_check_mode=True)["kept"]
    assert kept["reason"] == "used by Pod user"


def test_a_node_that_a_taint_keeps_kube_proxy_off_is_not_pending(cluster, remove_unchecked):
    cluster.register("tainted", "192.168.77.99", {"kubernetes.io/os": "none"})
    tolerations = [{"key": "other", "operator": "Exists"}]
    spec = {"template": {"spec": {"tolerations": tolerations}}}
    cluster.api.patch(DAEMON_SET, {"spec": {**spec, "updateStrategy": {"type": "OnDelete"}}})
    cluster.api.patch(
        path("Node", "tainted"),
        {
            "metadata": {"labels": {"kubernetes.io/os": "linux"}},
            "spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]},
        },
    )
    result = remove_unchecked(nodes=["node1"], _ansible_check_mode=True)
    assert result["pending_nodes"] == ["node1", "node2", "node3"]
