"""The check `replacement`, on stand-in objects shaped after the products' charts."""

import time

import pytest

from lab.api import eventually, path
from lab.baseline import objects, unchanged
from lab.control_plane import ADDRESS
from lab.kubelet import FAILS
from lab.neighbours import DNS_ADDRESS, balanced, installed, node_local_dns, reader, service
from lab.replacements import (
    antrea,
    calico,
    calico_installation,
    cilium,
    cilium_node_config,
    cilium_that_mounts,
    config_map,
    felix,
    kube_router,
    variables,
)

KUBECONFIG = "--kubeconfig=/var/lib/kube-router/kubeconfig"
NODE2 = {"matchLabels": {"kubernetes.io/hostname": "node2"}}
SERVER = f"https://{ADDRESS}:6443"
URLS = {"k8s-api-server-urls": f"{SERVER} https://192.168.77.2:6443"}
HOST = variables(KUBERNETES_SERVICE_HOST=ADDRESS)
SECRET = {"secretKeyRef": {"name": "settings", "key": "replacement"}}
EVERYWHERE = cilium_node_config("all", "true", {})
V3 = "projectcalico.org/v3"
ON_NODE2 = "kubernetes.io/hostname == 'node2'"


def built_with(*flags):
    return {"command": ["cilium-dbg", "build-config", *flags]}


def waiting_for_kube_proxy():
    settings, agent, operator = cilium()
    waits = {"name": "wait-for-kube-proxy", "image": "stand-in"}
    agent["spec"]["template"]["spec"]["initContainers"].append(waits)
    return [settings, agent, operator]


READY = {
    "cilium": cilium(),
    "cilium strict": cilium("strict"),
    "cilium by api urls": cilium(
        host="", settings=URLS, builder=built_with(f"--k8s-api-server-urls={SERVER}")
    ),
    "cilium by kubeconfig": cilium(
        host="",
        settings={"k8s-kubeconfig-path": "/etc/kubeconfig"},
        builder=built_with("--k8s-kubeconfig-path=/etc/kubeconfig"),
    ),
    "cilium by node config": [EVERYWHERE, *cilium("false")],
    "cilium by an allowed key": [
        EVERYWHERE,
        *cilium("false", builder=built_with("--allow-config-keys=debug,kube-proxy-replacement")),
    ],
    "cilium by a later source": [
        config_map("more", {"kube-proxy-replacement": "true"}, "default"),
        *cilium("false", builder=built_with("--source=config-map,config-map:default/more")),
    ],
    "cilium by flag": cilium("false", agent={"args": ["--kube-proxy-replacement=true"]}),
    "cilium by the map that it mounts": cilium_that_mounts("own", "true"),
    "cilium beside kube-router": [*cilium(), *kube_router("--run-service-proxy=false")],
    "calico": [felix("default", True), *calico()],
    "calico by variable": [felix("default", False), *calico(FELIX_BPFENABLED="true")],
    "calico by its v3 definitions": [felix("default", True, V3), *calico()],
    "calico by the oldest selector": [
        felix("a", True, nodeSelector="has(kubernetes.io/os)"),
        felix("b", False, nodeSelector=ON_NODE2),
        *calico(),
    ],
    "calico by operator": [
        calico_installation(linuxDataplane="BPF", bpfNetworkBootstrap="Enabled"),
        *calico(host="", namespace="default"),
    ],
    "kube-router": kube_router(KUBECONFIG),
    "antrea": antrea(),
    "antrea by kubeconfig": antrea(server="", more="clientConnection: {kubeconfig: /etc/own}"),
}

NOT_READY = {
    "nothing": ([], ["found no Cilium"]),
    "cilium off": (cilium("false"), ["Cilium is not set to replace"]),
    "cilium partial, by the Service": (
        cilium("partial", host=""),
        ["Cilium is not set", "] DaemonSet kube-system/cilium reaches", "k8sServiceHost"],
    ),
    "cilium's operator by the Service": (
        cilium(operator_host="10.96.0.1"),
        ["Deployment kube-system/cilium-operator reaches"],
    ),
    "cilium's init container by the Service": (
        cilium(host="", settings=URLS),
        ["init container config of DaemonSet kube-system/cilium reaches"],
    ),
    "cilium waits for kube-proxy": (waiting_for_kube_proxy(), ["waitForKubeProxy"]),
    "cilium off on one node": (
        [cilium_node_config("a", "true", {}), cilium_node_config("b", "false", NODE2), *cilium()],
        ["not set to replace kube-proxy (on node2)"],
    ),
    "cilium's node config picks none": (
        [cilium_node_config("none", "true", None), *cilium("false")],
        ["(on node1, node2, node3)"],
    ),
    "cilium's node config is denied": (
        [
            EVERYWHERE,
            *cilium("false", builder=built_with("--deny-config-keys=kube-proxy-replacement")),
        ],
        ["Cilium is not set"],
    ),
    "cilium's node config is no source": (
        [EVERYWHERE, *cilium_that_mounts("cilium-config", "false")],
        ["Cilium is not set"],
    ),
    "cilium off by variable": (
        cilium(agent={"env": HOST + variables(CILIUM_KUBE_PROXY_REPLACEMENT="false")}),
        ["Cilium is not set"],
    ),
    "cilium's variable is in a Secret": (
        cilium(
            agent={"env": [*HOST, {"name": "CILIUM_KUBE_PROXY_REPLACEMENT", "valueFrom": SECRET}]}
        ),
        ["cannot read Cilium's configuration"],
    ),
    "cilium's map is missing": (cilium()[1:], ["kube-system/cilium-config does not exist"]),
    "cilium serves another proxy's Services": (
        cilium(settings={"k8s-service-proxy-name": "cilium"}),
        ["default/dns, default/kubernetes, default/web, since k8s-service-proxy-name"],
    ),
    "calico off": (calico(), ["bpfEnabled"]),
    "calico off on one node": (
        [felix("default", True), felix("node.node3", False), *calico()],
        ["(on node3)"],
    ),
    "calico off by selector": (
        [felix("default", True), felix("old", False, nodeSelector=ON_NODE2), *calico()],
        ["(on node2)"],
    ),
    "calico off in the group that it uses": (
        [felix("default", False), felix("default", True, V3), *calico()],
        ["Calico is not set"],
    ),
    "calico on etcd": (calico(ETCD_ENDPOINTS="https://etcd"), ["cannot read Calico's"]),
    "calico by the Service": (
        [felix("default", True), *calico(host="")],
        ["kubernetes-services-endpoint"],
    ),
    "calico's installer by the Service": (
        [felix("default", True), *calico(installer={"envFrom": []})],
        ["init container install-cni of"],
    ),
    "kube-router off": (kube_router(KUBECONFIG, "--run-service-proxy=false"), ["is not set"]),
    "kube-router by the Service": (kube_router(), ["--kubeconfig or --master"]),
    "antrea off": (antrea(proxy_all=False), ["proxyAll"]),
    "antrea by the Service": (antrea(server=""), ["kubeAPIServerOverride"]),
    "antrea's file is damaged": (antrea(more="["), ["cannot read Antrea's", "not valid YAML"]),
}

SCTP = {"protocol": "SCTP"}
INGRESS = {"ip": "198.51.100.7"}
ANOTHERS = {"labels": {"service.kubernetes.io/service-proxy-name": "other"}}
RANGES = ["--service-external-ip-range=198.51.100.0/24", "--loadbalancer-ip-range", "192.0.2.0/24"]


def annotated(key, value):
    return {"annotations": {key: value}}


def only(kind):
    return annotated("service.cilium.io/type", kind)


# A plugin, and for each setting: words of the message, a Service that it drops, one that it serves.
OMISSIONS = {
    "cilium": (
        cilium(settings={"enable-health-check-nodeport": "false"}),
        [
            ("enable-sctp", service(port=SCTP), service(port=SCTP, metadata=ANOTHERS)),
            ("enable-sctp", service(port=SCTP), service(port=SCTP, clusterIP="None")),
            ("health-check", balanced(INGRESS, externalTrafficPolicy="Local"), balanced(INGRESS)),
        ],
    ),
    "cilium's annotations": (
        cilium(),
        [
            ("io/type", service(metadata=only("NodePort")), service(metadata=only("ClusterIP"))),
            ("io/type", balanced(INGRESS, only("ClusterIP")), balanced(INGRESS, only("other"))),
            (
                "io/node",
                service(metadata=annotated("service.cilium.io/node", "edge")),
                service(metadata=annotated("service.cilium.io/node-selector", "role=edge")),
            ),
        ],
    ),
    "cilium with sctp": (
        cilium(settings={"enable-sctp": "true"}),
        [("targetPort", service(port={**SCTP, "targetPort": 81}), service(port=SCTP))],
    ),
    "calico": (
        [felix("default", True, bpfExcludeCIDRsFromNAT=["10.96.0.96/28", "192.0.2.7"]), *calico()],
        [
            ("balancer", balanced({"ip": "192.0.2.7"}), balanced(INGRESS)),
            ("external", service(externalIPs=["192.0.2.7"]), service(externalIPs=["192.0.2.8"])),
            ("ExcludeCIDRs", service(clusterIP="10.96.0.99"), service(clusterIP="10.96.0.95")),
            ("SCTP", service(port=SCTP), service(port={"protocol": "UDP"})),
            (
                "natExcludeService",
                service(metadata=annotated("projectcalico.org/natExcludeService", "true")),
                service(metadata=annotated("projectcalico.org/natExcludeService", "false")),
            ),
        ],
    ),
    "antrea": (
        antrea(more="  skipServices: [10.96.0.99, default/skipped]\n  proxyLoadBalancerIPs: false"),
        [
            ("skipServices", service(clusterIP="10.96.0.99"), service(clusterIP="10.96.0.95")),
            ("skipServices", service("skipped"), service()),
            ("proxyLoadBalancerIPs", balanced(INGRESS), balanced({**INGRESS, "ipMode": "Proxy"})),
        ],
    ),
    "kube-router": (
        kube_router(KUBECONFIG, *RANGES),
        [
            ("external", service(externalIPs=["192.0.2.7"]), service(externalIPs=["198.51.100.7"])),
            ("--loadbalancer-ip-range", balanced(INGRESS), balanced({"ip": "192.0.2.7"})),
            (
                "skiplbips",
                balanced({"ip": "192.0.2.7"}, annotated("kube-router.io/service.skiplbips", "")),
                service(port=SCTP),
            ),
        ],
    ),
    "kube-router 2.7": (
        kube_router(KUBECONFIG, tag="v2.7.1"),
        [("SCTP", service(port=SCTP), service(externalIPs=["192.0.2.7"]))],
    ),
}


@pytest.mark.parametrize("manifests", READY.values(), ids=READY)
def test_a_ready_replacement_passes(cluster, remove, manifests):
    with installed(cluster, manifests), unchanged(cluster):
        result = remove(_ansible_check_mode=True)
    assert (result["refusals"], result["changed"]) == ([], True)
    assert any("10256" in warning for warning in result["warnings"])


@pytest.mark.parametrize(("manifests", "phrases"), NOT_READY.values(), ids=NOT_READY)
def test_anything_less_is_refused(cluster, remove, manifests, phrases):
    with installed(cluster, manifests), unchanged(cluster):
        results = [remove(), remove(_ansible_check_mode=True)]
    for result in results:
        assert (result["failed"], result["changed"]) == (True, False)
        assert {it["check"] for it in result["refusals"]} == {"replacement"}
        assert [phrase for phrase in phrases if phrase not in result["msg"]] == []
        assert not ("cannot read" in result["msg"] and "is not set to" in result["msg"])


@pytest.mark.parametrize(("manifests", "cases"), OMISSIONS.values(), ids=OMISSIONS)
def test_a_service_that_would_be_dropped_is_named(cluster, remove, manifests, cases):
    with installed(cluster, manifests):
        for setting, dropped, served in cases:
            with installed(cluster, [dropped]):
                (refusal,) = remove(_ansible_check_mode=True)["refusals"]
            assert f"Services default/{dropped['metadata']['name']}, since" in refusal["problem"]
            assert setting in refusal["problem"] + refusal["remedy"]
            with installed(cluster, [served]):
                assert remove(_ansible_check_mode=True)["refusals"] == []


def test_cilium_serves_a_service_on_the_nodes_that_it_names(cluster, remove):
    cluster.install(cilium())
    labels = {"service.cilium.io/node": "edge"}
    cluster.api.patch(path("Node", "node2"), {"metadata": {"labels": labels}})
    selected = service("selected", metadata=annotated("service.cilium.io/node-selector", "a=b"))
    with installed(cluster, [service(metadata={"annotations": labels}), selected]):
        result = remove(_ansible_check_mode=True)
    assert "(on node1, node3)" in result["msg"]
    assert any("may not serve default/selected" in it for it in result["warnings"])


def test_the_dns_service_may_be_left_to_node_local_dns(cluster, remove):
    cluster.install(antrea(more=f"  skipServices: [{DNS_ADDRESS}]"))
    assert "default/dns, since" in remove(_ansible_check_mode=True)["msg"]
    cache = node_local_dns()
    cache["spec"]["template"]["spec"]["nodeSelector"] = NODE2["matchLabels"]
    cluster.install([cache])
    assert "(on node1, node3)" in remove(_ansible_check_mode=True)["msg"]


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
        for manifest in cilium("false"):
            cluster.api.create(manifest)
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


def test_an_agent_older_than_its_configuration_is_refused_until_it_restarts(cluster, remove):
    cluster.install(cilium("false"))
    time.sleep(1)  # The API server's clock counts whole seconds.
    change = {"data": {"kube-proxy-replacement": "true"}}
    cluster.api.patch(path("ConfigMap", "cilium-config"), change)
    with unchanged(cluster):
        said = remove()["msg"]
    assert "rollout restart daemonset/cilium" in said
    assert "unproxy_restart_agents" in said
    template = {"metadata": {"annotations": {"restarted": "yes"}}}
    cluster.api.patch(path("DaemonSet", "cilium"), {"spec": {"template": template}})
    cluster.await_rollout("cilium")
    assert remove(_ansible_check_mode=True)["refusals"] == []


def test_a_replacement_that_a_new_node_would_lack_is_warned_of(cluster, remove, play):
    known = {"key": "kubernetes.io/hostname", "operator": "Exists"}
    picked = cilium_node_config("known", "true", {"matchExpressions": [known]})
    cluster.install([picked, *cilium("false")])
    assert "turned on node by node" in str(remove(_ansible_check_mode=True)["warnings"])
    assert "turned on node by node" in play("unproxy.kube.remove", "--check")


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


def test_calico_older_than_its_api_address_is_refused(cluster, remove):
    endpoint, agent = calico()
    cluster.install([felix("default", True), agent])
    time.sleep(1)
    cluster.api.create(endpoint)
    assert "Calico's pod is older" in remove(_ansible_check_mode=True)["msg"]
