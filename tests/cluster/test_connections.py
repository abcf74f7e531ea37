"""Open connections through the playbooks, and a detach beside the real kube-proxy."""

import json
import os
import socket

from lab import held
from lab.api import eventually, socket_on
from lab.control_plane import ADDRESS
from lab.measure_switches import by_restart
from lab.neighbours import installed, service
from lab.replacements import manifest
from lab.runs import REMOVE, RESTORE

SLICE = manifest("discovery.k8s.io/v1", "EndpointSlice", "statsd", "default", addressType="IPv4")
SLICE["metadata"]["labels"] = {"kubernetes.io/service-name": "statsd"}
STATSD = [
    service("statsd", {"port": 8125, "protocol": "UDP"}, clusterIP="10.96.0.125"),
    SLICE | {"endpoints": [{"addresses": [ADDRESS]}], "ports": [{"port": 8080, "protocol": "UDP"}]},
]


def test_the_check_and_the_run_count_what_the_client_keeps(cluster, play, tmp_path):
    def counts(*flags):
        play(REMOVE, "--limit=node1", *flags, unproxy_report=str(report))
        found = json.loads(report.read_text())["nodes"]["node1"]["connections"]
        return found["kept"], found["lost"]

    report, node = tmp_path / "report.json", cluster.nodes[0]
    # Those that earlier tests left open.
    node.run("conntrack", "--flush")
    client = held.Client(cluster.pod(node))
    try:
        cluster.install_replacement()
        foreseen, counted = counts("--check"), counts()
        assert foreseen == counted == (sum(client.exchange()), 0) == (len(held.SIZES) + 1, 0)
    finally:
        client.stop()
    assert cluster.state(node) == cluster.own_state(node)


def test_after_a_restore_no_rule_of_ours_decides_for_a_udp_socket(cluster, play):
    cluster.install_replacement()
    node = cluster.nodes[0]
    # The stand-in replacement does not serve this Service, so the socket needs a rule.
    with socket_on(node, kind=socket.SOCK_DGRAM) as client, installed(cluster, STATSD):
        eventually("it is served", lambda: "default/statsd cluster" in node.sh("iptables-nft-save"))
        client.connect(("10.96.0.125", 8125))
        said = " ".join(play(REMOVE, "--limit=node1").split())
        assert "UDP sockets will stay with one endpoint" in said
        assert f"(pid {os.getpid()})" in said
        assert "udp-sockets-v1" in node.sh("nft list ruleset")
        play(RESTORE)
        assert "unproxy" not in node.sh("nft list tables")


def test_a_starting_kube_proxy_attaches_its_rules(cluster):
    comment, node = "unproxy: detached", cluster.nodes[0]
    match = f"-m comment --comment '{comment}'"
    detach = {
        "nftables": f"nft 'insert rule ip kube-proxy nat-output return comment \"{comment}\"'",
        "iptables": f"iptables-nft -t nat -I KUBE-SERVICES -j RETURN {match}",
    }
    for mode, command in detach.items():
        by_restart(cluster, mode)
        node.sh(command)
        assert comment in str(cluster.state(node))
        by_restart(cluster, mode)
        eventually("it is attached", lambda: comment not in str(cluster.state(node)))
