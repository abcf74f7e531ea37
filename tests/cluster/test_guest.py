"""Switches to and from IPVS with a live kube-proxy, on a node whose kernel has IPVS."""

import re

from lab import measure_switches as switches
from lab.baseline import marks, unchanged
from lab.hosts import Lab

VIP = "192.168.77.200:6443"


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
