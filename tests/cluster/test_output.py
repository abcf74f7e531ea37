"""What a run prints. The replacement and kubelet are stand-ins."""

import re
import subprocess

import pytest

from lab import tools
from lab.runs import REMOVE, SWITCH

AUDIT = "unproxy.kube.audit"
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


def test_a_switch_fits_on_a_page(cluster):
    said = quietly(cluster, SWITCH, unproxy_mode="nftables")
    assert len([line for line in said.splitlines() if line.strip()]) <= 50, said
    assert not re.search("none|chains|hooks", said)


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
