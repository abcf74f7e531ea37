"""What a run prints. The replacement and kubelet are stand-ins."""

import json
import re
import subprocess

import pytest

from lab import dataplane, tools
from lab.runs import AUDIT, REMOVE, RESTORE, SWITCH

QUIET = {"ANSIBLE_DISPLAY_OK_HOSTS": "false", "ANSIBLE_DISPLAY_SKIPPED_HOSTS": "false"}


def quietly(cluster, *words, core=tools.DEFAULT_CORE, status=0, **variables):
    cluster.await_kube_proxy("iptables")
    command = [tools.ansible(core=core), "-i", cluster.inventory(**variables), *words]
    env = tools.ansible_environment(core=core) | QUIET
    ends = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, env=env, text=True, check=False, **ends)
    assert done.returncode == status, done.stdout
    return done.stdout


@pytest.mark.parametrize("core", tools.ANSIBLE_CORES)
def test_a_refusal_is_printed_once_as_text_and_counts_no_change(cluster, core):
    said = quietly(cluster, REMOVE, "--check", "--diff", core=core, status=2)
    assert said.count("[replacement]") == 1
    assert re.search(r"^Refused, and nothing was changed\.\n\[replacement\] found no ", said, re.M)
    assert "rollout_report" not in said
    assert re.findall(r"changed=(\d+)", said) == ["0"] * 3


@pytest.mark.parametrize("core", ["2.16", "2.22"])
def test_a_check_names_the_node_of_each_warning_and_diff(cluster, core):
    cluster.install_replacement()
    saved = "/etc/iptables/rules.v4"
    node = cluster.nodes[0]
    node.sh(f"mkdir -p /etc/iptables; iptables-nft-save >{saved}")
    try:
        said = quietly(cluster, REMOVE, "--check", "--diff", core=core, unproxy_saved_rules="warn")
    finally:
        node.sh(f"rm {saved}")
    (warning,) = (line for line in said.splitlines() if saved in line and "WARNING" in line)
    assert warning.startswith("[WARNING]: node1: ")
    assert "`unproxy_saved_rules: purge`" in warning
    assert sorted(re.findall(r"^(\w+):\n  probe ", said, re.M)) == ["node1", "node2", "node3"]
    assert "0" not in re.findall(r"changed=(\d+)", said)


def test_a_switch_fits_on_a_page_and_says_how_to_go_back(cluster):
    said = quietly(cluster, SWITCH, unproxy_mode="nftables")
    assert len([line for line in said.splitlines() if line.strip()]) <= 50, said
    assert not re.search("none|chains|hooks", said)
    assert "kube-proxy is now in nftables mode. Before, it was in iptables mode.\n" in said
    assert f"To go back: ansible-playbook {SWITCH} -e unproxy_mode=iptables\n" in said


def test_a_restore_verifies_as_much_after_an_outage_as_otherwise(cluster, play, tmp_path):
    cluster.install_replacement()
    report = tmp_path / "report.json"
    said = play(REMOVE, "--limit=node2,node3", unproxy_serial=2)
    assert "Not in this run: node1." in said
    assert f"To go back: ansible-playbook {RESTORE}\n" in said
    dataplane.damage(cluster.nodes[1])
    said = play(RESTORE, "--limit=node2,node3", unproxy_report=str(report))
    nodes = json.loads(report.read_text())["nodes"]
    cut_off, served = (
        sorted((it["from"], it["service"], it["kind"]) for it in node["verified"])
        for node in nodes.values()
    )
    assert cut_off == served
    assert {it[0] for it in cut_off} == {"host", "peer", "pod"}
    assert f"To go back: ansible-playbook {REMOVE} --limit node2,node3\n" in said


def test_a_restore_after_an_outage_fails_a_node_whose_pods_stay_cut_off(cluster, play):
    cluster.install_replacement()
    node = cluster.nodes[1]
    play(REMOVE, "--limit=node2")
    dataplane.damage(node)
    node.run("nft", "table ip wall { chain on { type filter hook forward priority 0; drop; }; }")
    try:
        said = play(RESTORE, "--limit=node2", fails=True, unproxy_probe_attempts=1)
    finally:
        node.run("nft", "delete table ip wall")
    assert "node2: From a pod, DNS answers on no node" in said


def test_the_audit_names_the_cluster_and_the_steps_that_remain(cluster, play):
    cluster.nodes[2].run("iptables-nft", "-P", "FORWARD", "DROP")
    said = play(AUDIT, kube_network_plugin="flannel", kube_proxy_mode="iptables")
    assert f"Cluster: 192.168.77.1:6443, Kubernetes v{tools.KUBERNETES}" in said
    removal = said.partition("Can kube-proxy be removed? Not yet.")[2].partition("\n\n")[0]
    steps = re.findall(r"^  \d\. (\[\w+\]|Run .*)", removal, re.M)
    commands = [f"Run ansible-playbook unproxy.kube.{it}" for it in ("rehearse", "remove")]
    assert steps == ["[replacement]", "[accept_rules]", "[inventory]", *commands]

    cluster.nodes[2].run("iptables-nft", "-P", "FORWARD", "ACCEPT")
    cluster.install_replacement()
    said = play(AUDIT)
    assert "Can kube-proxy be removed? Yes." in said
    assert "Can kube-proxy switch to nftables mode? Yes." in said
