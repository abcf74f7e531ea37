"""The probes and the rehearsal through the playbooks, on a dual-stack cluster.

The replacement is a stand-in, and so are kubelet and the pods.
"""

import contextlib
import json
import re

import pytest

from lab import dataplane, traffic
from lab.api import eventually, path
from lab.baseline import Baseline, marks, pod_uids, unchanged
from lab.cluster import Cluster
from lab.control_plane import ADDRESS
from lab.faults import Relay
from lab.hosts import Lab
from lab.replacements import WEB_SERVICE, manifest


def probes(targets, *origins):
    return {(origin, target) for target in targets for origin in origins or ("host", "pod")}


API, WEB = ["kubernetes"], ["web", "web IPv6"]
DNS, NODE_PORTS = ["dns", "dns IPv6"], ["web node port", "web node port IPv6"]
EVERYTHING = API + WEB + DNS + NODE_PORTS


def named(found):
    """A report's probes, in the form of `probes`."""
    return {
        (
            it["from"],
            it["service"].removeprefix("default/")
            + " node port" * (it["kind"] == "node_port")
            + " IPv6" * it["address"].startswith("["),
        )
        for it in found
    }


@pytest.fixture(scope="module")
def start():
    with Lab() as lab:
        yield Baseline(Cluster.create(lab, dual_stack=True))


@pytest.fixture
def play(play, cluster, tmp_path):
    """With a working replacement. Returns what the playbook said, and its report by node."""
    cluster.install_replacement()

    def run(name, *flags, fails, **variables):
        report = tmp_path / "report.json"
        variables |= {"unproxy_report": str(report), "unproxy_probe_attempts": 2}
        said = play(f"unproxy.kube.{name}", *flags, fails=fails, **variables)
        return said, json.loads(report.read_text())["nodes"]

    return run


def states(nodes):
    return [node["state"] for node in nodes.values()]


@contextlib.contextmanager
def after_the_rehearsal(cluster, action):
    """Gives a kubeconfig through which `action` happens just before the first Node is changed."""
    pending = [action]

    def rule(request):
        if pending and request.writes and "/nodes/" in request.url and "dryRun" not in request.url:
            pending.pop()()
        return request.forward(request.url)

    with Relay(cluster, rule) as relay:
        yield relay.kubeconfig
    assert not pending


@pytest.mark.parametrize(
    ("fault", "would_break"),
    {
        "all": probes(EVERYTHING),
        "all but kubernetes": probes(WEB + DNS + NODE_PORTS),
        "UDP": probes(DNS),
        "pods": probes(EVERYTHING, "pod"),
        "node ports": probes(NODE_PORTS),
        "IPv6": probes(it for it in EVERYTHING if "IPv6" in it),
    }.items(),
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_broken_replacement_is_refused_at_the_first_node(cluster, play, fault, would_break):
    for host in cluster.nodes:
        dataplane.damage(host, fault)
    # The control plane goes last.
    first = cluster.nodes[1]
    before = cluster.state(first)
    clients = [traffic.Client(host, WEB_SERVICE) for host in (first, cluster.pod(first))]
    with unchanged(cluster):
        said, nodes = play("remove", fails=True)
    outcomes = [client.stop() for client in clients]

    assert "[rehearsal] node2: without kube-proxy, " in said
    assert named(nodes["node2"]["rehearsal"]["failed"]) == would_break
    assert states(nodes) == ["pending", "refused", "pending"]
    assert cluster.state(first) == before
    for outcome in outcomes:
        assert outcome.attempts > 10
        assert (outcome.failures, outcome.open_connection_survived) == ([0], True)


def test_what_no_rehearsal_sees_is_rolled_back(cluster, play):
    """On node2 the replacement breaks later. On node3 it serves no node port to other hosts."""
    _, node2, node3 = cluster.nodes
    dataplane.damage(node3, "other hosts")
    flags = ("--limit=node2,node3", "-eunproxy_serial=100%")
    with after_the_rehearsal(cluster, lambda: dataplane.damage(node2, "UDP")) as kubeconfig:
        said, nodes = play("remove", *flags, fails=True, unproxy_kubeconfig=kubeconfig)

    assert [node["rehearsal"] for node in nodes.values()] == [{"result": "passed"}] * 2
    assert re.search(r"node2: without kube-proxy's rules, 10.96.0.10:53/UDP .* from the host", said)
    assert re.search(r"node3: 192.168.77.13:30080 \(.* not answer from another host", said)
    assert states(nodes) == ["rolled_back"] * 2
    assert (marks(cluster), pod_uids(cluster).keys()) == ({}, {"node1", "node2", "node3"})
    assert traffic.answers(cluster.pod(node2), dataplane.DNS_SERVICE)
    assert traffic.answers(cluster.control.host, ("192.168.77.13", 30080))


OTHERS = {
    "dead": ("10.96.0.81", 80),
    "declines": ("10.96.0.82", 80),
    "ending": ("10.96.0.83", 80),
    "extra": ("10.96.0.84", 80),
    "mysql": ("10.96.0.85", 3306),
    "skipped": ("10.96.0.86", 80),
    "syslog": ("10.96.0.87", 514),
}


@pytest.fixture
def other_services(cluster):
    """kube-proxy has them all. Nothing listens at the endpoint of `dead`, and `syslog` is UDP."""
    objects = []
    for name, (address, port) in OTHERS.items():
        protocol = {"protocol": "UDP" if name == "syslog" else "TCP"}
        spec = {"clusterIP": address, "ports": [{"port": port, **protocol}]}
        objects.append(manifest("v1", "Service", name, "default", spec=spec))
        if name == "declines":
            objects[-1]["metadata"]["annotations"] = {"unproxy.kube/probe": "false"}
        ports = [{"port": 9 if name == "dead" else traffic.BACKEND_PORT, **protocol}]
        subsets = [{"addresses": [{"ip": ADDRESS}], "ports": ports}]
        objects.append(manifest("v1", "Endpoints", name, "default", subsets=subsets))
    cluster.install(objects)
    for host in cluster.nodes:
        for name in OTHERS.keys() - {"dead", "syslog"}:
            eventually(f"{name} answers", lambda h=host, n=name: traffic.answers(h, OTHERS[n]))
    yield
    cluster.uninstall(objects)


@pytest.mark.usefixtures("other_services")
def test_services_that_are_dead_or_left_out_block_nothing(cluster, play):
    """node2 probes all Services, and node3 one by name. The replacement serves only some."""
    _, node2, node3 = cluster.nodes
    dataplane.serve(node2, OTHERS["ending"])
    dataplane.serve(node2, OTHERS["extra"])
    dataplane.serve(node3, OTHERS["extra"])

    def end_a_service():
        cluster.api.patch(path("Endpoints", "ending", "default"), {"subsets": None})
        slices = path("EndpointSlice", namespace="default", version="discovery.k8s.io/v1")
        slices += "?labelSelector=kubernetes.io/service-name=ending"
        eventually("its slice is gone", lambda: not cluster.api.items(slices))
        dataplane.start(node2)
        dataplane.serve(node2, OTHERS["extra"])

    choice = "{{ 'all' if inventory_hostname == 'node2' else 'default/extra' }}"
    settings = {
        "unproxy_serial": "100%",
        "unproxy_probe_services": choice,
        "unproxy_probe_skip_services": ["default/skipped", 3306],
    }
    with after_the_rehearsal(cluster, end_a_service) as kubeconfig:
        settings["unproxy_kubeconfig"] = kubeconfig
        said, nodes = play("remove", "--limit=node2,node3", fails=False, **settings)

    assert states(nodes) == ["done"] * 2
    everything = probes([*EVERYTHING, "extra"]) | probes(NODE_PORTS, "peer")
    assert named(nodes["node2"]["verified"]) == everything
    assert named(nodes["node3"]["verified"]) == probes(["kubernetes", "extra"])
    assert "not verified: 10.96.0.83:80 (default/ending): it has no endpoints now" in said
    assert "not verified: default/syslog: SCTP, and UDP other than DNS, cannot be probed" in said
    assert all(cluster.state(host) == cluster.own_state(host) for host in (node2, node3))


def test_the_policy_local_excuses_no_silence_on_the_node_itself(cluster, play):
    """The node has no endpoint of its own, and the replacement does not know the Service."""
    node2, outside = cluster.nodes[1], ("192.0.2.90", 80)
    spec = {"type": "NodePort", "externalIPs": [outside[0]], "externalTrafficPolicy": "Local"}
    spec |= {"clusterIP": "10.96.0.90", "ports": [{"port": 80, "nodePort": 30090}]}
    subsets = [{"addresses": [{"ip": ADDRESS}], "ports": [{"port": traffic.BACKEND_PORT}]}]
    objects = [
        manifest("v1", "Service", "ingress", "default", spec=spec),
        manifest("v1", "Endpoints", "ingress", "default", subsets=subsets),
    ]
    cluster.install(objects)
    try:
        eventually("it answers", lambda: traffic.answers(node2, outside))
        dataplane.serve(node2, ("10.96.0.90", 80))
        said, nodes = play("remove", "--limit=node2", fails=True, unproxy_rehearse=False)
    finally:
        cluster.uninstall(objects)
    assert re.search(r"192.0.2.90:80 \(default/ingress\).* not answer from the host", said)
    assert states(nodes) == ["rolled_back"]


def test_the_playbook_rehearse_has_a_row_for_each_node_and_removes_nothing(cluster, play):
    _, node2, node3 = cluster.nodes
    dataplane.damage(node2, "UDP")
    # Behind kube-proxy's chains, where the rehearsal hides it too.
    dataplane.stop(node3)
    dataplane.start(node3, priority=10)
    before = [cluster.state(host) for host in cluster.nodes]
    with unchanged(cluster):
        said, _ = play("rehearse", fails=True)
    assert [cluster.state(host) for host in cluster.nodes] == before
    assert re.search("node1 +passed", said)
    assert re.search("node2 +failed +4 probes would fail", said)
    assert re.search("node3 +not rehearsed +the chain services of the table stand-in may", said)


def test_verify_excuses_a_network_policy_and_not_a_dead_kind_of_address(cluster, play):
    """A filter stands in for the policy: only node1 reaches the Service `guarded`."""
    node1, node2, node3 = cluster.nodes
    guarded = ("10.96.0.70", 80)
    spec = {"clusterIP": guarded[0], "ports": [{"port": 80}]}
    subsets = [{"addresses": [{"ip": ADDRESS}], "ports": [{"port": traffic.BACKEND_PORT}]}]
    objects = [
        manifest("v1", "Service", "guarded", "kube-public", spec=spec),
        manifest("v1", "Endpoints", "guarded", "kube-public", subsets=subsets),
        manifest("networking.k8s.io/v1", "NetworkPolicy", "all", "kube-public", spec={}),
    ]
    drop = f"type filter hook output priority -300; ip daddr {guarded[0]} drop;"
    cluster.install(objects)
    try:
        for host in (node2, node3):
            host.run("nft", f"table ip guard {{ chain out {{ {drop} }}; }}")
        eventually("it answers", lambda: traffic.answers(node1, guarded))
        no_ipv6 = "type filter hook output priority -300; ip6 daddr fd00:96::/64 drop;"
        node3.run("nft", f"table ip6 guard {{ chain out {{ {no_ipv6} }}; }}")
        said, _ = play("verify", "--limit=node1,node2", fails=False)
        assert re.search(r"guarded\) does not answer from the host .* by a network policy", said)
        _, nodes = play("verify", "--limit=node3", fails=True)
    finally:
        cluster.uninstall(objects)
        node3.run("nft", "delete table ip6 guard", check=False)
        for host in (node2, node3):
            host.run("nft", "delete table ip guard", check=False)
    (problem,) = nodes["node3"]["problems"]
    assert re.search(r"fd00:96::80.* although the same pods answer at another address", problem)
