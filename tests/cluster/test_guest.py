"""Switches to and from IPVS with a live kube-proxy, on a node whose kernel has IPVS."""

import re

from lab import measure_switches as switches
from lab.api import eventually, path
from lab.baseline import marks, unchanged
from lab.hosts import Lab
from lab.replacements import WEB_SERVICE, manifest
from lab.runs import SWITCH, yaml_file

VIP = "192.168.77.200:6443"


def assert_a_cluster_ip_can_be_used_again(cluster):
    """While its route stays. The new Service has the port of the node's own SSH server."""
    node, (address, _) = cluster.nodes[0], WEB_SERVICE
    assert address in node.sh("ip route show table local proto 117")

    def answers():
        talk = f"exec 3<>/dev/tcp/{address}/22 && echo hello >&3 && head -n 1 <&3"
        clients = [node, cluster.pod(node)]
        return {it.run("timeout", "5", "bash", "-c", talk, check=False).stdout for it in clients}

    endpoints = cluster.api.get(path("Endpoints", "web", "default"))["subsets"]
    cluster.api.delete(path("Service", "web", "default"))
    eventually("it is gone", lambda: address not in node.sh("nft list table ip kube-proxy"))
    assert answers() == {""}
    other = [
        manifest(
            "v1", "Service", "new", "default", spec={"clusterIP": address, "ports": [{"port": 22}]}
        ),
        manifest("v1", "Endpoints", "new", "default", subsets=endpoints),
    ]
    cluster.install(other)
    eventually("the new Service answers", lambda: answers() == {"hello\n"}, 60)


def test_ipvs_to_nftables_loses_no_connection():
    with Lab() as lab:
        cluster = switches.create(lab, "ipvs", guest=True)
        node = cluster.nodes[0]
        node.run("ipvsadm", "--add-service", "--tcp-service", VIP, "--scheduler", "rr")
        before = cluster.state(node)
        assert {"link kube-ipvs0", f"-A -t {VIP} -s rr"} <= set(before)

        with unchanged(cluster):
            said = cluster.playbook("unproxy.kube.switch_mode", unproxy_mode="nftables").stdout
        assert "kube-proxy in nftables mode flushes all of IPVS" in said
        assert VIP in said
        assert cluster.state(node) == before

        def switch():
            switches.by_playbook(cluster, "nftables", unproxy_skip_checks=["foreign_ipvs"])
            assert "table ip unproxy-connections {" in cluster.state(node)
            # What the host's open connections need is no work for a second run.
            assert re.search("node1 .* changed=0", switches.by_playbook(cluster, "nftables"))

        for outcome in switches.under_traffic(cluster, switch):
            assert outcome.attempts > 10
            assert (outcome.failures, outcome.open_connection_survived) == ([0], True)
        assert marks(cluster) == {}
        removed = switches.purge_after_closing(cluster, "nftables")
        assert removed == {"connection_routes", "connection_tables"}
        state = switches.comparable_state(cluster)
    # Without the excluded service too: kube-proxy flushed it, which is why the playbook refuses.
    assert state == switches.fresh_state("nftables")


def test_without_a_pod_range_the_host_is_served_and_no_table_stays():
    with Lab() as lab:
        cluster = switches.create(lab, "iptables", guest=True)
        switches.forget_pod_range(cluster, "iptables")
        for outcome in switches.under_traffic(
            cluster, lambda: switches.by_playbook(cluster, "ipvs")
        ):
            assert outcome.attempts > 10
            assert (outcome.failures, outcome.open_connection_survived) == ([0], True)
        assert [line for line in cluster.state(cluster.nodes[0]) if "unproxy" in line] == []


def test_one_run_does_both_parts_and_what_stays_does_not_harm_a_new_service():
    """The image's tag stands in for 1.32, which tests/trials runs."""
    with Lab() as lab:
        cluster = switches.create(lab, "ipvs", guest=True)
        switches.retag(cluster, "v1.32.3", "ipvs")
        hold = 'setsid --fork sleep 1800 3<>"/dev/tcp/$1/$2" &>/dev/null'
        cluster.nodes[0].sh(hold, *map(str, WEB_SERVICE))
        plan = cluster.playbook(SWITCH, "--check", unproxy_mode="nftables").stdout
        assert "would be in iptables mode, and then in nftables mode" in plan
        note = {"raw": "echo {{ unproxy_target_mode }} >>/run/modes"}
        said = switches.by_playbook(
            cluster, "nftables", unproxy_after_batch=yaml_file(cluster, note)
        )
        assert "now in nftables mode. Before, it was in ipvs mode." in said
        assert "Next" not in said
        assert cluster.nodes[0].sh("cat /run/modes").split() == ["iptables", "nftables"]
        assert_a_cluster_ip_can_be_used_again(cluster)
