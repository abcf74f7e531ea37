"""switch_mode between iptables and nftables mode, under traffic. kubelet is a stand-in."""

import re

import pytest
import yaml

from lab import traffic
from lab.api import path
from lab.baseline import CONFIG_MAP, DAEMON_SET, marks, objects, pod_uids, unchanged
from lab.kubelet import FAILS
from lab.node_state import synced_mode
from lab.replacements import WEB_SERVICE
from lab.runs import SWITCH, yaml_file


def config(cluster):
    return yaml.safe_load(cluster.api.get(CONFIG_MAP)["data"]["config.conf"])


def configure(cluster, **sections):
    whole = config(cluster)
    whole |= {name: whole[name] | values for name, values in sections.items()}
    cluster.api.patch(CONFIG_MAP, {"data": {"config.conf": yaml.safe_dump(whole)}})


@pytest.mark.smoke
def test_no_connection_fails_there_or_back_or_in_a_rollback(start, cluster, play):
    hosts = [*cluster.nodes[:2], cluster.pod(cluster.nodes[1])]
    clients = [traffic.Client(host, WEB_SERVICE) for host in hosts]
    both_modes = "nft list table ip kube-proxy && iptables-legacy -t nat -S KUBE-SERVICES"
    unhealthy = yaml_file(cluster, {"raw": both_modes})
    said = play(SWITCH, fails=True, unproxy_mode="nftables", unproxy_after_batch=unhealthy)
    assert "Rolled back: node2." in said
    for mode in ("nftables", "iptables"):
        for client in clients:
            client.next_step()
        said = play(SWITCH, unproxy_mode=mode)
        handed_over = re.findall(rf"^(\w+): in {mode} mode on kubeadm's DaemonSet", said, re.M)
        assert handed_over == ["node2", "node3", "node1"]
        pods = pod_uids(cluster)
        cluster.await_kube_proxy(mode)
        assert pod_uids(cluster) == pods
    for outcome in [client.stop() for client in clients]:
        assert outcome.attempts > 10
        assert (outcome.failures, outcome.open_connection_survived) == ([0, 0, 0], True)
    assert (objects(cluster), marks(cluster)) == (start.objects, {})


def test_the_end_stops_at_the_first_node_that_fails(cluster, play, switch):
    switch(mode="nftables", nodes=["node1", "node2"])
    hangs = {"metadata": {"annotations": {FAILS: "nftables hangs"}}}
    cluster.api.patch(path("Node", "node2"), hangs)
    interim = pod_uids(cluster, "kube-proxy-switch")["node1"]
    said = play(SWITCH, fails=True, unproxy_mode="nftables", unproxy_wait_timeout=8)
    assert re.search("Last part: kube-proxy restarts once more.* on node1, node2, node3", said)
    assert "Stopped at node2. No later node was touched." in said
    assert "node2 MAY HAVE NO SERVICES" in said
    assert pod_uids(cluster, "kube-proxy-switch")["node1"] == interim

    cluster.api.patch(path("Node", "node2"), {"metadata": {"annotations": {FAILS: None}}})
    pod = cluster.pods("kube-proxy-switch")["node2"]["metadata"]["name"]
    cluster.api.delete(path("Pod", pod))
    play(SWITCH, unproxy_mode="nftables")
    assert (marks(cluster), {synced_mode(host) for host in cluster.nodes}) == ({}, {"nftables"})


def test_the_settings_come_along_unless_they_conflict(cluster, play, switch):
    configure(cluster, iptables={"masqueradeAll": True, "syncPeriod": "45s"})
    configure(cluster, nftables={"syncPeriod": "10s"})
    with unchanged(cluster):
        said = play(SWITCH, fails=True, unproxy_mode="nftables")
        assert "iptables.syncPeriod: 45s but nftables.syncPeriod: 10s" in said
    configure(cluster, nftables={"syncPeriod": "0s"})
    with unchanged(cluster):
        said = play(SWITCH, "--check", "--diff", unproxy_mode="nftables")
    assert "mode: nftables; nftables.masqueradeAll: true; nftables.syncPeriod: 45s" in said
    before = config(cluster)
    switch(mode="nftables")
    carried = before["nftables"] | {"masqueradeAll": True, "syncPeriod": "45s"}
    assert config(cluster) == before | {"mode": "nftables", "nftables": carried}


def test_a_gap_is_refused_unless_the_operator_accepts_it(cluster, play, switch):
    with unchanged(cluster):
        said = switch(mode="nftables", skip_checks=[])["msg"]
    assert re.search(r"\[gap\] .*Run the playbook unproxy.kube.switch_mode", said)
    spec = cluster.api.get(DAEMON_SET)["spec"]
    mounts = spec["template"]["spec"]["containers"][0]["volumeMounts"]
    mounts.append({"name": "kube-proxy", "mountPath": "/usr/local/sbin"})
    cluster.api.patch(DAEMON_SET, {"spec": spec})
    cluster.await_kube_proxy("iptables")
    with unchanged(cluster):
        said = play(SWITCH, fails=True, unproxy_mode="nftables")
    assert re.search(r"\[gap\] .*mounts something at /usr/local/sbin.*nearly a second", said)
    said = play(SWITCH, "--limit=node2", unproxy_mode="nftables", unproxy_skip_checks="gap")
    assert "node2: now in nftables mode" in said
