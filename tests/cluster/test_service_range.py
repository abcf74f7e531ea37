"""The lab's own network inside a Service range, where real kube-proxy in nftables mode drops it."""

from lab.baseline import marks, unchanged
from lab.neighbours import installed
from lab.node_state import synced_mode
from lab.replacements import manifest
from lab.runs import SWITCH


def test_the_switch_is_refused_and_a_node_that_it_cuts_off_is_rolled_back(cluster, play):
    spec = {"cidrs": ["192.168.77.0/24"]}
    with installed(cluster, [manifest("networking.k8s.io/v1", "ServiceCIDR", "hosts", spec=spec)]):
        with unchanged(cluster):
            said = play(SWITCH, fails=True, unproxy_mode="nftables")
        for words in ("[service_addresses]", "the API server (192.168.77.1)", "own network"):
            assert words in " ".join(said.split())
        said = play(
            SWITCH, fails=True, unproxy_mode="nftables", unproxy_skip_checks="service_addresses"
        )
    assert "Rolled back: node2. The probed Services answer there again" in said
    assert (marks(cluster), synced_mode(cluster.nodes[1])) == ({}, "iptables")
    assert "kube-proxy" not in cluster.nodes[1].sh("nft list tables")
