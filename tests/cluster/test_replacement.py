"""The check `replacement` against an API server: what is fetched for it, and the agents' pods.

Its decisions are tested on snapshots, in src/cluster/checks/replacement/tests.
"""

import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.api import eventually, path, socket_on
from lab.baseline import objects, unchanged
from lab.kubelet import FAILS
from lab.neighbours import balanced, installed, reader, service
from lab.replacements import (
    antrea,
    calico,
    calico_installation,
    cilium,
    cilium_node_config,
    config_map,
    felix,
    kube_router,
    manifest,
)

EVERYWHERE = cilium_node_config("all", "true", {})
SCTP = {"protocol": "SCTP"}
BALANCER = {"ip": "198.51.100.7"}
INJECTOR = {
    "name": "sidecar-injector.istio.io",
    "clientConfig": {"url": "https://127.0.0.1:1"},
    "sideEffects": "None",
    "admissionReviewVersions": ["v1"],
}
WEBHOOKS = ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration")


def built_with(*flags):
    return {"command": ["cilium-dbg", "build-config", *flags]}


def annotated(name, key, value):
    return service(name, metadata={"annotations": {key: value}})


# Between them, these need every kind and every field of a Service that only this check reads.
FETCHED = {
    "cilium": (
        [
            config_map("more", {"kube-proxy-replacement": "true"}, "default"),
            *cilium("false", builder=built_with("--source=config-map,config-map:default/more")),
            manifest("node.k8s.io/v1", "RuntimeClass", "vm", handler="kata"),
            manifest(*WEBHOOKS, "mesh", webhooks=[INJECTOR]),
            annotated("narrow", "service.cilium.io/type", "NodePort"),
            annotated("edge", "service.cilium.io/node", "edge"),
            annotated("picked", "service.cilium.io/node-selector", "a=b"),
        ],
        ["RuntimeClass vm", "default/narrow", "default/edge"],
        ["Istio", "default/picked"],
    ),
    "calico": (
        [
            felix("default", True, "projectcalico.org/v3"),
            calico_installation(kubeProxyManagement="Enabled"),
            *calico(host="192.0.2.7", namespace="default", KUBERNETES_SERVICE_PORT="80"),
            service("front", externalIPs=["192.0.2.7"]),
            annotated("excluded", "projectcalico.org/natExcludeService", "true"),
        ],
        ["default/front", "default/front", "default/excluded", "kubeProxyManagement"],
        [],
    ),
    "antrea": (
        [
            *antrea(),
            balanced(
                BALANCER, loadBalancerSourceRanges=["192.0.2.0/24"], externalTrafficPolicy="Local"
            ),
        ],
        ["open the Services default/special"],
        ["health check node ports"],
    ),
    "kube-router": (
        [
            *kube_router("--kubeconfig=/kubeconfig", "--loadbalancer-ip-range=198.51.100.0/24"),
            balanced(BALANCER, {"annotations": {"kube-router.io/service.skiplbips": ""}}),
        ],
        ["skiplbips"],
        ["primary address"],
    ),
}


@pytest.mark.parametrize(("manifests", "refused", "warned"), FETCHED.values(), ids=FETCHED)
def test_all_that_the_check_reads_is_fetched(cluster, remove, manifests, refused, warned):
    with installed(cluster, manifests), unchanged(cluster):
        result = remove()
    assert (result["failed"], result["changed"]) == (True, False)
    assert [it["check"] for it in result["refusals"]] == ["replacement"] * len(refused), result
    assert [phrase for phrase in refused if phrase not in result["msg"]] == []
    assert [phrase for phrase in warned if phrase not in str(result["warnings"])] == []


def test_felixs_cleanup_refuses_only_the_removal_that_may_roll_back(cluster, remove, play):
    setting = "bpfKubeProxyIptablesCleanupEnabled"
    with installed(cluster, [felix("default", True, **{setting: None}), *calico()]):
        with unchanged(cluster):
            assert setting in play("unproxy.kube.remove", fails=True)
        result = remove(_ansible_check_mode=True)
    assert result["refusals"] == []
    assert setting in str(result["warnings"])


def test_cilium_reads_a_nodes_label_if_told_to(cluster, remove):
    off = {"config.cilium.io/kube-proxy-replacement": "false"}
    cluster.api.patch(path("Node", "node2"), {"metadata": {"labels": off}})
    cluster.install(cilium(builder=built_with("--source", "config-map:cilium-config,node")))
    assert "not set to replace kube-proxy (on node2)" in remove(_ansible_check_mode=True)["msg"]


def test_a_user_who_may_not_list_services_is_told_what_was_not_checked(cluster, remove):
    rule = {"apiGroups": ["apps", "cilium.io"], "resources": ["*"], "verbs": ["list"]}
    with installed(cluster, [*cilium(), service(port=SCTP)]), reader(cluster, rule) as kubeconfig:
        result = remove(kubeconfig=kubeconfig, _ansible_check_mode=True)
    assert result["refusals"] == []
    assert any("not checked that the replacement serves" in it for it in result["warnings"])


def test_a_cluster_without_nodes_needs_a_replacement_for_the_first(cluster, remove):
    nodes = cluster.api.items(path("Node"))
    try:
        for node in nodes:
            cluster.api.delete(path("Node", node["metadata"]["name"]))
        before = objects(cluster)
        assert "found no Cilium" in remove(wait=False)["msg"]
        for each in cilium("false"):
            cluster.api.create(each)
        assert "(on the first node to join)" in remove(wait=False)["msg"]
        assert objects(cluster) == before
        cluster.api.create(EVERYWHERE)
        assert remove(_ansible_check_mode=True)["refusals"] == []
    finally:
        for node in nodes:
            cluster.register(node["metadata"]["name"], node["status"]["addresses"][0]["address"])


def test_only_the_nodes_concerned_need_a_ready_agent(cluster, remove):
    cluster.install(cilium())
    cluster.api.patch(path("Node", "node2"), {"metadata": {"annotations": {FAILS: "cilium-agent"}}})
    status = path("DaemonSet", "cilium")
    eventually("it crashes", lambda: cluster.api.get(status)["status"]["numberReady"] == 2)
    with unchanged(cluster):
        assert "Cilium has no Ready pod (on node2)" in remove()["msg"]
    assert remove(nodes=["node3"])["changed"]


def test_an_agent_that_is_not_rolled_out_is_refused(cluster, remove):
    cluster.install(cilium())
    template = {"metadata": {"annotations": {"new": "yes"}}}
    strategy = {"type": "OnDelete"}
    patch = {"spec": {"template": template, "updateStrategy": strategy}}
    cluster.api.patch(path("DaemonSet", "cilium"), patch)
    with unchanged(cluster):
        assert "Cilium is not rolled out" in remove()["msg"]


def test_an_agent_older_than_its_configuration_is_refused_until_it_restarts(cluster, remove, play):
    cluster.install(cilium("false"))
    time.sleep(1)  # The API server's clock counts whole seconds.
    change = {"data": {"kube-proxy-replacement": "true"}}
    cluster.api.patch(path("ConfigMap", "cilium-config"), change)
    with unchanged(cluster):
        said = remove()["msg"]
    assert "rollout restart daemonset/cilium" in said
    assert "unproxy_restart_agents" in said
    said = play("unproxy.kube.remove", "--check", "--limit=node2", unproxy_restart_agents=True)
    assert re.search(r"on node2 \(at least \d+ open\)\. .* set unproxy_drain", said), said
    template = {"metadata": {"annotations": {"restarted": "yes"}}}
    cluster.api.patch(path("DaemonSet", "cilium"), {"spec": {"template": template}})
    cluster.await_rollout("cilium")
    assert remove(_ansible_check_mode=True)["refusals"] == []


def test_a_replacement_that_a_new_node_would_lack_is_refused(cluster, remove, play):
    known = {"key": "kubernetes.io/hostname", "operator": "Exists"}
    picked = cilium_node_config("known", "true", {"matchExpressions": [known]})
    cluster.install([picked, *cilium("false")])
    assert "turned on node by node" in str(remove(_ansible_check_mode=True)["refusals"])
    assert "turned on node by node" in play("unproxy.kube.remove", "--check", fails=True)


def test_an_agent_older_than_its_nodes_label_is_refused(cluster, remove):
    moved = {"io.cilium.migration/kube-proxy-replacement": "true"}
    cluster.install([cilium_node_config("moved", "true", {"matchLabels": moved}), *cilium("false")])
    time.sleep(1)
    cluster.api.patch(path("Node", "node2"), {"metadata": {"labels": moved}})
    with unchanged(cluster):
        assert "older than its configuration (on node2)" in remove(nodes=["node2"])["msg"]

    # Cilium reads its settings in an init container, so that is the start that counts.
    pod = path("Pod", cluster.pods("cilium")["node2"]["metadata"]["name"])
    ended = {"exitCode": 0, "startedAt": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}
    status = {"name": "config", "image": "stand-in", "state": {"terminated": ended}}
    cluster.api.patch(f"{pod}/status", {"status": {"initContainerStatuses": [status]}})
    assert remove(nodes=["node2"], _ansible_check_mode=True)["refusals"] == []


def test_a_health_check_node_port_is_handed_over_or_the_node_goes_back(cluster, play):
    def agent():
        return cluster.pods("cilium").get("node2", {}).get("metadata", {}).get("uid")

    def stand_in():
        """As the real agents, it binds only when it starts."""
        eventually("the agent restarts", lambda: agent() not in (first, None), 120)
        listener = socket_on(node)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", 31999))
        listener.listen()
        return listener

    def is_open():
        with socket_on(cluster.control.host) as client:
            return not client.connect_ex((cluster.address(node), 31999))

    cluster.install_replacement()
    node, first = cluster.nodes[1], agent()
    edge = service(type="LoadBalancer", externalTrafficPolicy="Local", healthCheckNodePort=31999)
    with installed(cluster, [edge]), ThreadPoolExecutor(1) as thread:
        eventually("kube-proxy answers there", is_open)
        said = play("unproxy.kube.remove", "--limit=node2", fails=True, unproxy_probe_attempts=1)
        assert "(the health check node port of default/special) does not answer" in said
        assert (agent(), is_open()) == (first, True)

        listener = thread.submit(stand_in)
        play("unproxy.kube.remove", "--limit=node2", unproxy_restart_agents=True)
        with listener.result():
            assert "node2" not in cluster.pods()
