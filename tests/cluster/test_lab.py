"""What the other tests rely on when they compare a firewall under a live kube-proxy."""

from lab import neighbours
from lab.api import eventually


def test_a_firewall_compares_equal_after_kube_proxy_has_synced_again(cluster):
    def states():
        return [cluster.state(host) for host in cluster.nodes]

    cluster.await_kube_proxy("iptables")
    cluster.await_deleted_services()
    before = states()
    for _ in range(3):
        with neighbours.installed(cluster, [neighbours.service("brief")]):
            eventually("all have it", lambda: all("default/brief" in str(it) for it in states()))
        cluster.await_deleted_services()
        assert states() == before


def test_the_order_of_other_rules_counts(cluster):
    host, jump = cluster.nodes[0], "FORWARD -j DOCKER-USER"
    cluster.await_kube_proxy("iptables")
    cluster.await_deleted_services()
    before = cluster.state(host)
    host.sh(f"iptables-nft -D {jump}; iptables-nft -I {jump}")
    moved = cluster.state(host)
    host.sh(f"iptables-nft -D {jump}; iptables-nft -A {jump}")
    assert sorted(moved) == sorted(before)
    assert moved != before
