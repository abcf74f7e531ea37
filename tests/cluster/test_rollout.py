"""No fault or bad setting leaves a node without Services. The replacement is a stand-in."""

import json
import re
from pathlib import Path

import pytest
import yaml

from lab import dataplane, replacements, traffic
from lab.api import eventually, path
from lab.baseline import KUBEADM_CONFIG, LEASE, apply_patches, marks, objects, pod_uids, unchanged
from lab.kubelet import FAILS
from lab.node_state import synced_mode
from lab.replacements import WEB_SERVICE, config_map
from lab.runs import REMOVE, RESTORE, SWITCH, killed_after_a_batch, kubectl, yaml_file

FIXTURES = Path(__file__).parents[1] / "fixtures/cluster"
NO_PROBES = {"unproxy_probe": [], "unproxy_probe_services": 0}


def test_no_probe_is_no_verdict(cluster, play):
    cluster.install(replacements.cilium())
    with unchanged(cluster):
        assert "[probe] node1, node2, node3: no probe" in play(REMOVE, fails=True, **NO_PROBES)
        assert "[rehearsal] node2: " in play(REMOVE, "-eunproxy_probe=[]", fails=True)
    said = play(REMOVE, "--limit=node2", unproxy_skip_checks="probe", **NO_PROBES)
    assert "node2: kube-proxy is off, purged, but NOT VERIFIED" in said
    assert "Services answer" not in said


def test_empty_text_names_no_node(cluster, remove_unchecked, switch):
    with unchanged(cluster):
        for blank in ("", " ", ","):
            assert not remove_unchecked(nodes=blank)["changed"]
            assert not switch(mode="nftables", nodes=blank)["changed"]
        assert "state is empty" in remove_unchecked(state="")["msg"]


def test_bad_settings_are_refused_with_the_checks(cluster, play):
    cluster.install_replacement()
    bad = {
        "unproxy_serial": -1,
        "unproxy_skip_checks": "replacment",
        "unproxy_probe_skip_services": "mysql",
        "unproxy_probe_from": "nobody",
        "unproxy_before_batch": "missing.yml",
        "unproxy_after_batch": yaml_file(cluster, {"block": [{"no_such_module": {}}]}),
        "unproxy_pause": "confirm",
        "unproxy_report": "/missing/report.json",
    }
    with unchanged(cluster):
        said = play(REMOVE, fails=True, **bad)
        assert set(re.findall(r"\[settings\] node1, node2, node3: (\w+)", said)) == set(bad)
        one_host = "{{ '10.0.0.0/33' if inventory_hostname == 'node3' else [] }}"
        said = play(REMOVE, "--check", fails=True, unproxy_exclude_cidrs=one_host)
        assert re.search(r"\[settings\] node3: unproxy_exclude_cidrs.*10.0.0.0/33", said)
        differs = "{{ 'ipvs' if inventory_hostname == 'node3' else 'nftables' }}"
        said = play(SWITCH, fails=True, unproxy_mode=differs)
        assert "unproxy_mode must be the same for all hosts" in said


def test_an_inventory_without_the_groups_fails(cluster, play):
    inventory = cluster.lab.inventory({"masters": ["node1"], "kube_node": []})
    said = play(REMOVE, fails=True, inventory=inventory)
    assert "no host in the groups kube_control_plane or kube_node" in said


def test_a_rollback_needs_neither_the_first_api_host_nor_the_backup_nor_every_node(cluster, play):
    cluster.install_replacement()
    cluster.api.create(config_map("kube-proxy-backup", {"format": "1", "objects.json": "{"}))
    lose_the_api_host = {"set_fact": {"lab_host": "gone"}, "delegate_to": "control"}
    faults = [
        kubectl("delete node node3") | {"run_once": True},
        lose_the_api_host | {"delegate_facts": True},
        {"raw": "nft flush chain ip stand-in services"},
    ]
    groups = {"kube_control_plane": ["control", "node1"], "kube_node": ["node2", "node3"]}
    variables = {"unproxy_serial": 2, "unproxy_backup": False, "unproxy_probe_attempts": 1}
    inventory = cluster.lab.inventory(
        groups, unproxy_after_batch=yaml_file(cluster, *faults), **variables
    )
    said = play(REMOVE, "--limit=kube_node", fails=True, inventory=inventory, core="2.18")
    assert "-> control" in said
    assert "Node node3 was deleted during its batch" in said
    assert "Rolled back: node2." in said
    assert traffic.answers(cluster.nodes[1], WEB_SERVICE)
    assert (marks(cluster), cluster.api.find(LEASE)) == ({}, None)


def test_a_node_that_cannot_be_verified_is_named_first(cluster, play):
    cluster.install_replacement()
    hook = yaml_file(cluster, {"set_fact": {"lab_host": "gone"}})
    said = play(REMOVE, fails=True, unproxy_after_batch=hook)
    assert re.search(r"TASK \[.* Report\] \*+\n\[interrupted\] node2 MAY HAVE NO SERVICES", said)
    assert (marks(cluster), len(pod_uids(cluster))) == ({"node2": "true"}, 3)


def test_a_rollback_is_not_verified_by_an_earlier_probe(cluster, play):
    cluster.install_replacement()
    lost = [{"set_fact": {"lab_host": "gone"}}, {"raw": "true"}]
    hook = yaml_file(cluster, {"block": lost, "when": "inventory_hostname == 'node3'"})
    said = cluster.playbook(REMOVE, unproxy_after_batch=hook, unproxy_serial=2).stdout
    assert "node3 MAY HAVE NO SERVICES" in said
    assert "Rolled back: node2." in said
    assert (marks(cluster), len(pod_uids(cluster))) == ({"node3": "true"}, 3)


def test_one_pod_that_fails_leaves_the_rest_of_a_restore_verified(cluster, play, remove):
    cluster.install_replacement()
    remove()
    cluster.api.patch(path("Node", "node2"), {"metadata": {"annotations": {FAILS: "iptables"}}})
    said = play(RESTORE, fails=True, unproxy_rollout_timeout=15)
    assert "] node2 MAY HAVE NO SERVICES" in said
    assert marks(cluster) == {"node2": "true"}


def test_a_second_run_stays_out_and_begins_where_a_killed_one_was(cluster, play, remove):
    cluster.install_replacement()
    with killed_after_a_batch(cluster, REMOVE), unchanged(cluster):
        assert "[lock] another run is changing kube-proxy" in play(RESTORE, fails=True)
        assert remove()["refusals"][0]["check"] == "lock"
    assert marks(cluster) == {"node2": "started"}
    with unchanged(cluster):
        said = play(REMOVE, "--limit=node3", fails=True)
    assert "node2 MAY HAVE NO SERVICES" in said

    dataplane.damage(cluster.nodes[1], "UDP")
    said = play(REMOVE, fails=True, unproxy_probe_attempts=1)
    assert "Rolled back: node2." in said
    assert (marks(cluster), len(pod_uids(cluster))) == ({}, 3)


def test_a_strategy_in_ansible_cfg_changes_nothing_and_no_binary_stays(cluster, play, monkeypatch):
    cluster.install_replacement()
    (cluster.lab.folder / "ansible.cfg").write_text("[defaults]\nstrategy = free\n")
    monkeypatch.chdir(cluster.lab.folder)
    try:
        said = play(REMOVE)
    finally:
        Path("ansible.cfg").unlink()
    assert re.findall(r"^(\w+): kube-proxy is off.* to go: (\d)", said, re.M) == [
        ("node2", "2"),
        ("node3", "1"),
        ("node1", "0"),
    ]
    assert said.count("\nTASK [") <= 40
    assert [it.name for it in cluster.nodes if "unproxy-bin" in it.sh("ls /run")] == []
    assert not re.search("changed=[1-9]", play(REMOVE))


@pytest.mark.parametrize("core", ["2.16", "2.18"])
def test_what_the_cluster_and_its_nodes_say_stays_text(cluster, play, core):
    template = "{{6000+789}}"
    cluster.install_replacement()
    variables = {"unproxy_skip_checks": "owner,host_ports", "core": core}
    mine = f"iptables-legacy -t nat %s '{template}'"
    cluster.nodes[1].sh(f"{mine % '-N'}; {mine % '-A'} -j KUBE-MARK-MASQ")
    hook = {"raw": "iptables-legacy -t nat -S | grep -m1 -o '..6000.*'", "register": "said"}
    hook = yaml_file(cluster, hook, {"fail": {"msg": "{{ said.stdout | trim }}"}})
    try:
        said = play(REMOVE, "--limit=node2", fails=True, unproxy_after_batch=hook, **variables)
    finally:
        cluster.nodes[1].sh(f"{mine % '-F'}; {mine % '-X'}")
    assert f"unproxy_after_batch failed: {template}" in said
    assert any("kept" in line and template in line for line in said.splitlines())
    assert "6789" not in said


@pytest.mark.parametrize("playbook", [REMOVE, RESTORE])
def test_a_removal_that_0_1_left_half_done(start, cluster, play, playbook):
    cluster.install_replacement()
    cluster.api.create(yaml.safe_load((FIXTURES / "backup-1.yml").read_text()))
    apply_patches(cluster, FIXTURES / "removal-1.yml")
    eventually("two pods are gone", lambda: pod_uids(cluster).keys() == {"node3"})
    said = play(playbook)
    assert marks(cluster) == {}
    if playbook == REMOVE:
        assert "one node each: node2, node3, node1\n" in said
        assert objects(cluster).keys() == {KUBEADM_CONFIG}
    else:
        assert (objects(cluster), len(pod_uids(cluster))) == (start.objects, 3)


@pytest.mark.parametrize("mode", ["nftables", "iptables"])
def test_a_switch_that_0_1_left_half_done(start, cluster, play, mode):
    for interim in json.loads((FIXTURES / "switch-objects-1.json").read_text()):
        cluster.api.create(interim)
    apply_patches(cluster, FIXTURES / "switch-1.yml")
    eventually("the old pods are gone", lambda: not pod_uids(cluster))
    cluster.await_rollout("kube-proxy-switch")
    assert re.search("Batch 1 of .: node2, node3\n", play(SWITCH, unproxy_mode=mode))
    pods = pod_uids(cluster)
    cluster.await_rollout("kube-proxy")
    assert ([synced_mode(host) for host in cluster.nodes], pod_uids(cluster)) == ([mode] * 3, pods)
    assert (marks(cluster), objects(cluster).keys()) == ({}, start.objects.keys())
    assert cluster.api.get(path("DaemonSet", "kube-proxy"))["spec"]["updateStrategy"][
        "rollingUpdate"
    ]


@pytest.mark.parametrize(
    ("fixture", "playbook", "mode"),
    [
        ("removal", REMOVE, None),
        ("removal", RESTORE, "iptables"),
        ("switch", SWITCH, "nftables"),
        ("switch", SWITCH, "iptables"),
    ],
)
def test_what_0_2_left_half_done(start, cluster, play, fixture, playbook, mode):
    """That release finished node1, and was killed once it had drained and changed node2."""
    if fixture == "removal":
        cluster.install_replacement()
    left = json.loads((FIXTURES / f"{fixture}-0.2.0.json").read_text())
    for url, patch in left["patches"].items():
        cluster.api.patch(url, patch)
    eventually("two pods are gone", lambda: pod_uids(cluster).keys() == {"node3"})
    cluster.install(left["objects"])
    play(playbook, unproxy_take_over=True, **({"unproxy_mode": mode} if mode else {}))
    assert (marks(cluster), cluster.api.find(LEASE)) == ({}, None)
    assert "unschedulable" not in cluster.api.get(path("Node", "node2"))["spec"]
    assert objects(cluster).keys() == (start.objects.keys() if mode else {KUBEADM_CONFIG})
    if mode:
        assert [synced_mode(host) for host in cluster.nodes] == [mode] * 3
