"""The playbooks on a live cluster. The replacement and kubelet are stand-ins."""

import json
import re
import runpy
import shutil
import subprocess
from functools import partial

import pytest
import yaml

from lab import dataplane, replacements, tools, traffic
from lab.api import path
from lab.baseline import CONFIG_MAP, DAEMON_SET, KUBEADM_CONFIG, marks, objects, pod_uids, unchanged
from lab.cluster import Cluster
from lab.hosts import Lab
from lab.kubelet import FAILS
from lab.replacements import NODE_PORT, WEB_SERVICE
from lab.runs import REMOVE, RESTORE, SWITCH, kubectl, yaml_file


def states(cluster):
    return [cluster.state(host) for host in cluster.nodes]


def is_purged(cluster, host):
    return cluster.state(host) == cluster.own_state(host)


@pytest.mark.parametrize(
    "scenario", ["remove", pytest.param("restore", marks=pytest.mark.smoke), "switch_mode"]
)
def test_molecule(installed, tmp_path, scenario):
    with Lab() as lab:
        env = tools.ansible_environment(installed)
        env |= {"UNPROXY_LAB": lab.name, "MOLECULE_EPHEMERAL_DIRECTORY": str(tmp_path)}
        command = [tools.ansible("molecule"), "test", "--scenario-name", scenario]
        subprocess.run(command, cwd=tools.ROOT, env=env, stdin=subprocess.DEVNULL, check=True)


def test_a_removal_in_two_runs_fails_no_connection(cluster, play):
    """Also: Kubespray's inventory and wrapper, other names, --limit, and a host that is down."""
    cluster.install_replacement()
    folder = cluster.lab.folder / "kubespray"
    (folder / "group_vars/k8s_cluster").mkdir(parents=True)
    settings = {
        "kube_network_plugin": "cilium",
        "cilium_kube_proxy_replacement": "strict",
        "kube_config_dir": "/etc/kubernetes",
        "kube_vip_address": None,
    }
    (folder / "group_vars/k8s_cluster/k8s-cluster.yml").write_text(json.dumps(settings))
    wrappers = []
    for name in ("cluster.yml", "upgrade-cluster.yml"):
        (folder / name).write_text("- {hosts: localhost, gather_facts: false}")
        wrappers.append(shutil.copy(tools.ROOT / f"docs/examples/kubespray-{name}", folder))
    (folder / "hosts.ini").write_text(f"""
        [kube_control_plane]
        a-down
        master lab_host=node1 unproxy_node_name=node1
        [kube_node]
        worker-a lab_host=node2 kube_override_hostname=Node2
        worker-b lab_host=node3 kube_override_hostname=node3
        [all:vars]
        lab_name={cluster.lab.name}
    """)
    install, upgrade = (partial(play, it, inventory=folder / "hosts.ini") for it in wrappers)
    clients = [traffic.Client(host, WEB_SERVICE) for host in cluster.nodes]
    before = pod_uids(cluster)

    said = install("--limit=worker-a", f"-eunproxy_probe_node_port={NODE_PORT}", core="2.16")
    assert "not yet removed from node1, node3" in said
    assert pod_uids(cluster) == {name: before[name] for name in ("node1", "node3")}
    assert [is_purged(cluster, host) for host in cluster.nodes] == [False, True, False]

    said = upgrade("-eunproxy_serial=100%", "-eunproxy_probe=kubernetes,10.96.0.80:80", core="2.18")
    done = re.findall("^(.*): kube-proxy is off, purged, and Services answer", said, re.M)
    assert done == ["worker-b", "master"]
    assert re.search("a-down +unreachable", said)
    assert re.search("worker-a +unchanged", said)
    assert (objects(cluster).keys(), marks(cluster)) == ({KUBEADM_CONFIG}, {})
    assert all(is_purged(cluster, host) for host in cluster.nodes)
    for outcome in (client.stop() for client in clients):
        assert outcome.attempts > 10
        assert (outcome.failures, outcome.open_connection_survived) == ([0], True)


def test_the_last_play_sees_to_more_hosts_than_it_has():
    """A removal's last play has ten hosts at most."""
    with Lab() as lab:
        cluster = Cluster.create(lab, size=12)
        cluster.install_replacement()
        report = lab.folder / "report.json"
        done = cluster.playbook(REMOVE, unproxy_serial="100%", unproxy_report=str(report))
        assert done.returncode == 0, done.stdout
        nodes = json.loads(report.read_text())["nodes"]
        assert [it["state"] for it in nodes.values()] == ["done"] * 12
        assert (objects(cluster).keys(), marks(cluster)) == ({KUBEADM_CONFIG}, {})
        for host in cluster.nodes:
            assert is_purged(cluster, host)
            assert "unproxy-bin" not in host.sh("ls /run")


def test_a_later_run_neither_needs_the_replacement_nor_brings_kube_proxy_back(cluster, play):
    cluster.install_replacement()
    cluster.module("kube_proxy_remove")
    cluster.uninstall(replacements.cilium())
    for host in cluster.nodes[:2]:
        cluster.module("netfilter_purge", host)
    assert re.search("node2 +unchanged", play(REMOVE, "--check", "--limit=node1,node2"))

    dataplane.damage(cluster.nodes[2])
    variables = {"unproxy_probe_attempts": 1, "unproxy_skip_checks": "replacement"}
    said = play(REMOVE, "--limit=node3", fails=True, unproxy_rehearse=False, **variables)
    assert "node3 cannot be rolled back." in said
    assert DAEMON_SET not in objects(cluster)


def test_a_node_that_goes_down_after_the_check_is_left_for_later(cluster, play):
    cluster.install_replacement()
    status = json.dumps({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}})
    goes_down = kubectl(f"patch node node3 --subresource status -p '{status}'")
    check, *rest = (
        {"import_role": {"name": REMOVE, "tasks_from": it}} for it in ("check", "batch", "finish")
    )
    tasks = [check, goes_down | {"run_once": True}, *rest]
    whole = {"hosts": "kube_node", "gather_facts": False, "tasks": [check, *rest]}
    with unchanged(cluster):
        assert "this play has no serial" in play(yaml_file(cluster, whole), fails=True)
    own = yaml_file(cluster, whole | {"serial": "100%", "tasks": tasks})
    probe = {"unproxy_probe_node_port": NODE_PORT, "unproxy_probe_from": "control"}
    said = play(own, fails=True, **probe)
    assert "[node2 -> control]" in said
    assert "not yet removed from node1, node3" in said
    assert marks(cluster) == {"node2": "finished"}


def test_a_restored_kube_proxy_that_writes_no_rules_fails_the_run(start, cluster, play):
    cluster.install_replacement()
    cluster.module("kube_proxy_remove")
    hangs = {"metadata": {"annotations": {FAILS: "iptables hangs"}}}
    cluster.api.patch(path("Node", "node2"), hangs)
    image = start.objects[DAEMON_SET]["spec"]["template"]["spec"]["containers"][0]["image"]
    variables = {"unproxy_wait_timeout": 1, "unproxy_image": f"mirror/{image}"}
    said = play(RESTORE, "--limit=node2", fails=True, **variables)
    assert "node2: kube-proxy has written no rules in iptables mode" in said
    assert cluster.pods()["node2"]["spec"]["containers"][0]["image"] == f"mirror/{image}"


@pytest.mark.smoke
def test_a_broken_replacement_stops_at_the_first_node(start, cluster, play):
    cluster.install(replacements.cilium())
    before = pod_uids(cluster)
    said = play(REMOVE, fails=True, unproxy_probe_attempts=2, unproxy_rehearse=False)
    assert "Stopped at node2. No later node was touched." in said
    assert re.search("node2: .*10.96.0.1:443.* do not answer", said)
    assert "Rolled back: node2. The probed Services answer there again" in said
    assert traffic.answers(cluster.nodes[1], WEB_SERVICE)
    assert (objects(cluster), marks(cluster)) == (start.objects, {})
    assert [pod_uids(cluster)[name] == before[name] for name in sorted(before)] == [1, 0, 1]


@pytest.mark.parametrize(
    ("has_dataplane", "reason"),
    [(False, "The node attached them again"), (True, "remaining rules may be what serves it")],
)
def test_an_answer_through_kept_state_is_no_proof(cluster, play, has_dataplane, reason):
    cluster.install(replacements.cilium())
    node = cluster.nodes[0]
    if has_dataplane:
        dataplane.start(node)
    node.sh("iptables-nft -t nat -N MINE; iptables-nft -t nat -A MINE -j KUBE-SERVICES")
    node.sh("iptables-nft -t nat -A OUTPUT -j MINE")
    try:
        said = play(REMOVE, "--limit=node1", fails=True, unproxy_rehearse=False)
    finally:
        node.sh("for step in '-D OUTPUT -j' -F -X; do iptables-nft -t nat $step MINE; done")
    assert reason in said
    assert marks(cluster) == {}


def test_every_refusal_comes_at_once_and_changes_nothing(cluster, play):
    helms = {"meta.helm.sh/release-name": "proxy"}
    cluster.api.patch(DAEMON_SET, {"metadata": {"annotations": helms}})
    cluster.nodes[2].run("iptables-nft", "-P", "FORWARD", "DROP")
    before = states(cluster)
    variables = {
        "kube_network_plugin": "calico",
        "kube_proxy_remove": "false",
        "unproxy_probe": "10.96.9.9:80",
        "unproxy_probe_attempts": 1,
        "unproxy_node_name": "{{ inventory_hostname | replace('2', '9') }}",
    }
    with unchanged(cluster):
        said = play(REMOVE, fails=True, **variables)
        checks = set(re.findall(r"^\[(\w+)\] ", said, re.M))
        assert checks == {"nodes", "owner", "replacement", "inventory", "accept_rules", "probe"}
        assert "[accept_rules] node3: " in said

        said = play(SWITCH, "--check", fails=True, unproxy_mode="nftables", kube_proxy_mode="ipvs")
        assert set(re.findall(r"^\[(\w+)\] ", said, re.M)) == {"owner", "inventory", "accept_rules"}

        skips = "-eunproxy_skip_checks=owner,replacement,inventory,accept_rules"
        said = play(REMOVE, "--check", "--diff", skips, "-eunproxy_serial=3", kube_proxy_mode="x")
        assert re.search("node2 +would change", said)
        assert "- DaemonSet kube-system/kube-proxy" in said

        said = play(RESTORE, fails=True, unproxy_kubeconfig="/etc/none")
        assert "[api] node1: cannot use the kubeconfig /etc/none" in said
    assert states(cluster) == before


def test_a_mode_that_does_not_start_is_taken_back(start, cluster, play, switch):
    untouched = pod_uids(cluster)["node3"]
    switch(mode="nftables", nodes=["node1"])
    hangs = {"metadata": {"annotations": {FAILS: "nftables hangs"}}}
    cluster.api.patch(path("Node", "node2"), hangs)
    variables = {"unproxy_mode": "nftables", "unproxy_wait_timeout": 2}
    said = play(SWITCH, "--limit=node2,node3", fails=True, core="2.16", **variables)
    assert "node2: kube-proxy has written no rules in nftables mode" in said
    assert "Rolled back: node2." in said
    assert traffic.answers(cluster.nodes[1], WEB_SERVICE)
    assert (marks(cluster), pod_uids(cluster)["node3"]) == ({"node1": "finished"}, untouched)

    assert "node1: now in iptables mode" in play(SWITCH, unproxy_mode="iptables")
    assert (objects(cluster), marks(cluster)) == (start.objects, {})
    assert "table ip kube-proxy {" not in cluster.state(cluster.nodes[0])


def test_the_roles_work_in_a_play_of_ones_own(cluster, play):
    cluster.install_replacement()
    own = {"hosts": "kube_node", "gather_facts": False, "roles": [REMOVE]}
    with unchanged(cluster):
        said = play(yaml_file(cluster, own | {"strategy": "free"}), fails=True)
        assert "this play's is free" in said
        said = play(yaml_file(cluster, own), fails=True)
        assert "this play has no serial, so it would change node2, node3 at once" in said
        said = play(yaml_file(cluster, own | {"serial": 2}), fails=True, unproxy_serial=1)
        assert "this play's serial is above the 1 of unproxy_serial" in said
    role = {"role": REMOVE, "vars": {"unproxy_context": "kubernetes-admin@kubernetes"}}
    own |= {"hosts": "kube_node:kube_control_plane", "order": "sorted", "serial": [1, 2]}
    said = play(yaml_file(cluster, own | {"roles": [role]}), unproxy_context="another")
    assert (said.count("NODE "), objects(cluster).keys()) == (1, {KUBEADM_CONFIG})
    play(RESTORE, "--limit=node2", core="2.16")
    assert (marks(cluster).keys(), pod_uids(cluster).keys()) == ({"node1", "node3"}, {"node2"})


def test_a_play_of_ones_own_finishes_after_a_check_and_past_a_skipped_host(cluster, play):
    cluster.install_replacement()
    play(REMOVE, "--limit=node2")
    every = {"hosts": "kube_node:kube_control_plane", "gather_facts": False}
    check = every | {"tasks": [{"import_role": {"name": REMOVE, "tasks_from": "check"}}]}
    role = {"role": REMOVE, "when": "inventory_hostname != 'node2'"}
    change = every | {"order": "reverse_sorted", "serial": 1, "roles": [role]}
    said = play(yaml_file(cluster, check, change))
    assert (said.count("NODE "), objects(cluster).keys()) == (1, {KUBEADM_CONFIG})


def test_the_modules_examples_run(start, cluster, play, tmp_path):
    cluster.install_replacement()
    files = [tools.ROOT / f"plugins/modules/kube_proxy_{name}.py" for name in ("switch", "remove")]
    tasks = [it for file in files for it in yaml.safe_load(runpy.run_path(str(file))["EXAMPLES"])]
    examples = tmp_path / "examples.yml"
    examples.write_text(json.dumps([{"hosts": "node1", "gather_facts": False, "tasks": tasks}]))
    assert f"changed={len(tasks)} " in play(str(examples))
    assert objects(cluster).keys() == start.objects.keys()
    config = yaml.safe_load(cluster.api.get(CONFIG_MAP)["data"]["config.conf"])
    assert (config["mode"], config["nodePortAddresses"]) == ("nftables", ["0.0.0.0/0"])
