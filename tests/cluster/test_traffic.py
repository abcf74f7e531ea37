"""Real clients that no probe stands for, beside the real kube-proxy and a stand-in."""

import contextlib
import json
import socket

import pytest

from lab import dataplane
from lab.api import eventually
from lab.baseline import pod_uids, unchanged
from lab.control_plane import ADDRESS
from lab.replacements import NODE_PORT, WEB_SERVICE, manifest
from lab.runs import REMOVE, SWITCH, yaml_file
from lab.traffic import BACKEND_PORT, asking

STATSD = ("10.96.0.125", 8125)


@pytest.fixture(scope="module")
def outsider(start):
    """A host that is no Node, and that is routed to the cluster IPs through node2."""
    cluster = start.cluster
    cluster.control.host.sh("sysctl -qew net.bridge.bridge-nf-call-iptables=0")
    host = cluster.add_host("outsider", "nft")
    host.sh(f"ip route add 10.96.0.0/12 via {cluster.address(cluster.nodes[1])}")
    return host


@contextlib.contextmanager
def service(cluster, name, frontend, protocol):
    spec = {"clusterIP": frontend[0], "ports": [{"port": frontend[1], "protocol": protocol}]}
    behind = manifest("discovery.k8s.io/v1", "EndpointSlice", name, "default", addressType="IPv4")
    behind["endpoints"] = [{"addresses": [ADDRESS]}]
    behind["ports"] = [{"port": BACKEND_PORT, "protocol": protocol}]
    behind["metadata"]["labels"] = {"kubernetes.io/service-name": name}
    objects = [manifest("v1", "Service", name, "default", spec=spec), behind]
    cluster.install(objects)
    try:
        yield
    finally:
        cluster.uninstall(objects)


def leave_out_the_routed(node):
    node.run("nft", "insert rule ip stand-in services iifname eth0 ip daddr 10.96.0.0/12 return")


def what_is_left(cluster):
    script = "nft list tables | grep unproxy-traffic; ls /run/unproxy | grep traffic; true"
    return "".join(node.run("sh", "-c", script).stdout for node in cluster.nodes)


def test_clients_that_only_kube_proxy_serves_are_found_undisturbed(
    cluster, play, outsider, tmp_path
):
    cluster.install_replacement()
    node, report = cluster.nodes[1], tmp_path / "report.json"
    leave_out_the_routed(node)
    with (
        service(cluster, "statsd", STATSD, "UDP"),
        asking(cluster.pod(node), STATSD, socket.SOCK_DGRAM),
        asking(outsider, WEB_SERVICE),
        unchanged(cluster),
    ):
        assert "10.244.2.2 to udp 10.96.0.125:8125 (default/statsd)" in play(REMOVE, "--check")
        said = play("unproxy.kube.rehearse", fails=True, unproxy_report=str(report))
        assert "CLIENT" in said
        assert not what_is_left(cluster)
        nodes = json.loads(report.read_text())["nodes"]
        found = {(it["client"], it["service"]) for it in nodes["node2"]["traffic"]["clients"]}
        routed = f"host {cluster.address(outsider)}"
        assert found == {(routed, "default/web"), ("pod 10.244.2.2", "default/statsd")}
        assert nodes["node1"]["rehearsal"] == {"result": "passed"}

        said = play(REMOVE, "--limit=node2,node3", fails=True)
        assert f"[clients] node2: only kube-proxy serves the connections of {routed}" in said
        assert "lbExternalClusterIP" in said
        assert not what_is_left(cluster)

    dataplane.start(node)
    with asking(outsider, WEB_SERVICE):
        said = play(REMOVE, "--limit=node2,node3", unproxy_report=str(report))
    busy, idle = (
        json.loads(report.read_text())["nodes"][it]["traffic"] for it in ("node2", "node3")
    )
    assert busy["before"]["answered"]
    assert busy["after"]["answered"]
    assert idle["before"]["seen"] == idle["after"]["seen"] == 0
    assert "idle" in said
    assert not what_is_left(cluster)


def test_a_load_balancer_that_polls_port_10256_stops_even_a_check(cluster, play, outsider):
    cluster.install_replacement()
    node = cluster.nodes[1]
    try:
        with asking(outsider, (cluster.address(node), 10256)):
            said = play(REMOVE, "--check", fails=True)
    finally:
        node.run("conntrack", "--delete", "--proto=tcp", "--dport=10256")
    assert f"[health_checks] node2: {cluster.address(outsider)} polls" in said


def test_a_node_that_loses_a_client_attaches_the_rules_again(cluster, play, outsider):
    cluster.install_replacement()
    leave_out_the_routed(cluster.nodes[1])
    with asking(outsider, WEB_SERVICE):
        said = play(REMOVE, "--limit=node2", fails=True, unproxy_rehearse=False)
    assert f"connections of host {cluster.address(outsider)} to tcp 10.96.0.80:80" in said
    assert "attached them again" in said
    assert "Rolled back: node2" in said
    assert "node2" in pod_uids(cluster)
    assert not what_is_left(cluster)


def test_a_switch_fails_by_a_lost_client_and_not_by_a_dead_pod(cluster, play, outsider):
    node, control = cluster.nodes[1], cluster.control.host
    variables = {"unproxy_mode": "nftables", "unproxy_probe_services": "default/dns"}

    def switch(host, rule, chain, **more):
        """The rule comes after the first verdict."""
        add = {"raw": f"iptables-nft -I {chain} {rule} -j DROP", "delegate_to": host.name}
        try:
            tasks = yaml_file(cluster, add)
            return play(SWITCH, "--limit=node2", unproxy_after_batch=tasks, **variables, **more)
        finally:
            host.run("iptables-nft", "-D", chain, *rule.split(), "-j", "DROP", check=False)

    with asking(outsider, (cluster.address(node), NODE_PORT)):
        said = switch(node, f"-s {cluster.address(outsider)}", "FORWARD", fails=True)
        assert "clients that were answered before the change get no answer now" in said
        assert "(default/web)" in said
        assert "Rolled back: node2" in said
        said = switch(control, f"-p tcp --dport {BACKEND_PORT}", "INPUT")
        assert "no other node could show that the Service answers" in said
    assert not what_is_left(cluster)


def test_kubelets_way_to_the_api_server_is_tried_though_no_probe_goes_there(cluster, play):
    cluster.install_replacement()
    node, file = cluster.nodes[1], "/etc/kubernetes/kubelet.conf"
    node.write(file, json.dumps({"clusters": [{"cluster": {"server": "https://10.96.0.64:6443"}}]}))
    try:
        with service(cluster, "front", ("10.96.0.64", 6443), "TCP"):
            eventually("it is served", lambda: "10.96.0.64" in str(cluster.state(node)))
            said = play(REMOVE, "--limit=node2", fails=True, unproxy_probe_services=0)
    finally:
        node.run("rm", file)
    assert "10.96.0.64:6443 (kubelet's way to the API server) does not answer" in said
    assert "Rolled back: node2" in said
