"""A live kube-proxy in IPVS mode is removed and restored. The replacement is a stand-in."""

import json

from lab import dataplane, traffic
from lab.baseline import KUBEADM_CONFIG, marks, objects
from lab.cluster import Cluster
from lab.hosts import Lab
from lab.replacements import WEB_SERVICE, kube_router

VIP = "192.168.77.200:6443"


def test_ipvs_mode_is_rehearsed_removed_and_restored(tmp_path):
    def play(name, status):
        report = tmp_path / "report.json"
        done = cluster.playbook(name, unproxy_report=str(report), unproxy_wait_timeout=600)
        assert done.returncode == status, done.stdout
        return json.loads(report.read_text())["nodes"]["node1"]

    def tried(probes):
        return {(it["from"], it["address"]) for it in probes}

    def from_host_and_pod(*addresses):
        return {(origin, address) for origin in ("host", "pod") for address in addresses}

    everything = from_host_and_pod(
        "10.96.0.1:443", "10.96.0.10:53", "10.96.0.80:80", "192.168.77.11:30080"
    )
    with Lab() as lab:
        cluster = Cluster.create(lab, "ipvs", size=1, guest=True)
        node = cluster.nodes[0]
        node.run("ipvsadm", "--add-service", "--tcp-service", VIP, "--scheduler", "rr")
        before, addon = cluster.state(node), objects(cluster)
        assert "link kube-ipvs0" in before
        cluster.install_replacement()
        client = traffic.Client(cluster.pod(node), WEB_SERVICE)

        dataplane.damage(node, "UDP")
        refused = play("unproxy.kube.remove", 2)
        assert tried(refused["rehearsal"]["failed"]) == from_host_and_pod("10.96.0.10:53")

        dataplane.start(node)
        removed = play("unproxy.kube.remove", 0)
        assert removed["rehearsal"] == {"result": "passed"}
        assert tried(removed["verified"]) == everything
        assert objects(cluster).keys() == {KUBEADM_CONFIG}
        assert set(cluster.state(node)) ^ set(cluster.own_state(node)) == {f"-A -t {VIP} -s rr"}
        outcome = client.stop()
        assert outcome.attempts > 10
        assert (outcome.failures, outcome.open_connection_survived) == ([0], True)

        # So that what answers afterwards is kube-proxy.
        dataplane.stop(node)
        restored = play("unproxy.kube.restore", 0)
        assert tried(restored["verified"]) == everything
        cluster.pod(node).sh('timeout 60 bash -c "</dev/tcp/$1/$2"', *map(str, WEB_SERVICE))
        assert (objects(cluster), marks(cluster)) == (addon, {})
        assert sorted(cluster.state(node)) == sorted(before)


def test_only_kube_routers_ipvs_services_are_safe_from_a_rollback_in_nftables_mode():
    """kube-router is a stand-in."""
    with Lab() as lab:
        cluster = Cluster.create(lab, "nftables", size=1, guest=True)
        cluster.nodes[0].run("ipvsadm", "--add-service", "--tcp-service", VIP)

        def check():
            return cluster.playbook("unproxy.kube.remove", "--check").stdout

        assert f"flushes all of IPVS, and would delete tcp {VIP}" in check()
        cluster.install(kube_router("--kubeconfig=/kubeconfig"))
        said = check()
        assert "Replacement: kube-router" in said
        assert "[foreign_ipvs]" not in said
