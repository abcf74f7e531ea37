"""The playbooks reset and audit."""

import json
import re
import subprocess

import pytest

from lab import nodes, tools
from plugins.plugin_utils import variables

RESET = ("ansible-playbook", "unproxy.kube.reset")
AUDIT = ("ansible-playbook", "unproxy.kube.audit")
FOREIGN_JUMP = "iptables-nft -t nat -A DOCKER -p tcp --dport 81 -j KUBE-MARK-MASQ"


def table(said):
    """The closing table's rows by node, and the notes below it."""
    lines = re.findall(r"^NODE  .*?(?=^ok: )", said, re.S | re.M)[-1].splitlines()
    end = [*lines, ""].index("")
    heading, *rows = (re.split(" {2,}", line) for line in lines[:end])
    return {row[0]: dict(zip(heading, row, strict=True)) for row in rows}, "\n".join(lines[end:])


def start_stand_in(host, name):
    """A process that has only the name of the real one."""
    host.sh('cp /bin/sleep "/run/$1"; setsid --fork "/run/$1" 600 <&- >&- 2>&-', name)
    host.sh('timeout 60 sh -c \'until pidof -q "/run/$0"; do sleep 0.1; done\' "$1"', name)


@pytest.mark.parametrize("scenario", ["reset", "audit"])
def test_molecule(lab, installed, tmp_path, scenario):
    env = tools.ansible_environment(installed)
    env |= {"UNPROXY_LAB": lab.name, "MOLECULE_EPHEMERAL_DIRECTORY": str(tmp_path)}
    command = [tools.ansible("molecule"), "test", "--scenario-name", scenario]
    subprocess.run(command, cwd=tools.ROOT, env=env, stdin=subprocess.DEVNULL, check=True)


@pytest.mark.parametrize("core", tools.ANSIBLE_CORES)
def test_each_node_gets_a_truthful_row(lab, node, ansible, core):
    node.sh(FOREIGN_JUMP)
    lab.add("clean")
    start_stand_in(nodes.add_node(lab, "busy", "1.34-nftables-nft"), "kube-proxy")
    spared = lab.add("etcd1")
    spared.run(nodes.LOAD, "1.34-nftables-nft")
    groups = {"kube-master": ["node"], "kube_node": ["clean", "busy", "down"], "etcd": ["etcd1"]}
    lab.inventory(groups, unproxy_wait_timeout=0)

    rows, notes = table(ansible(*AUDIT, core=core, status=4))
    assert list(rows) == ["busy", "clean", "down", "node"]
    assert [row["MODE"] for row in rows.values()] == ["nftables", "-", "?", "iptables"]
    assert [row["RUNNING"][:3] for row in rows.values()] == ["yes", "no", "?", "no"]
    assert (rows["clean"]["FOUND"], rows["down"]["FOUND"]) == ("clean", "unreachable")
    assert rows["node"]["BACKEND"] == "nft"
    assert re.search("kept .*KUBE-MARK-MASQ: .*DOCKER", notes)

    rows, notes = table(ansible(*RESET, core=core, status=4))
    outcomes = [row["RESULT"] for row in rows.values()]
    assert outcomes == ["failed", "unchanged", "unreachable", "purged"]
    assert re.search(r"\d+ chains", rows["node"]["REMOVED"])
    assert re.search("kept .*KUBE-MARK-MASQ: .*DOCKER", notes)
    assert re.search("busy:\n  failed: .*kube-proxy", notes)
    assert nodes.kube_proxy_state(lab.host("busy"))
    assert nodes.kube_proxy_state(spared)


def test_check_mode_predicts_the_run_and_limit_is_kept(lab, node, ansible):
    other = nodes.add_node(lab, "other", "1.34-iptables-nft")
    lab.inventory({"kube_node": ["node", "other"]})
    before = nodes.firewall(node)
    preview, _ = table(ansible(*RESET, "--check", "--diff"))
    assert preview["node"]["RESULT"] == "would purge"
    assert nodes.firewall(node) == before
    rows, _ = table(ansible(*RESET, "--limit=node"))
    assert list(rows) == ["node"]
    assert rows["node"]["REMOVED"] == preview["node"]["TO REMOVE"]
    assert nodes.firewall(other) == before


def test_a_node_whose_kubelet_runs_is_not_changed_at_all(node, ansible):
    start_stand_in(node, "kubelet")
    node.sh("ipset create KUBE-CLUSTER-IP hash:ip,port")
    before = nodes.firewall(node)
    assert "kubelet" in ansible(*RESET, "-e", "unproxy_wait_timeout=0", status=2).split("fatal")[1]
    assert nodes.firewall(node) == before
    assert "KUBE-CLUSTER-IP" in node.sh("ipset list -name")
    ansible(*RESET, "-e", "unproxy_reset_kubelet=false unproxy_exclude_cidrs=192.0.2.1,192.0.2.2")
    assert nodes.kube_proxy_state(node) == []
    assert "iptables-nft filter KUBE-FIREWALL -" in nodes.firewall(node)


@pytest.mark.parametrize("core", tools.ANSIBLE_CORES)
def test_a_misspelt_variable_is_refused_and_a_blank_one_has_its_default(lab, node, ansible, core):
    before = nodes.firewall(node)
    for playbook in (RESET, AUDIT):
        said = ansible(*playbook, "-eunproxy_exclude_cidr=192.0.2.1", core=core, status=2)
        assert "no variable unproxy_exclude_cidr (the nearest is unproxy_exclude_cidrs)" in said
    assert nodes.firewall(node) == before
    lab.inventory({"kube_node": ["node"]}, **dict.fromkeys(variables.PLAIN_DEFAULTS, ""))
    assert table(ansible(*AUDIT, core=core))[0]["node"]["MODE"] == "iptables"
    ansible(*RESET, core=core)
    assert "iptables-nft filter KUBE-FIREWALL -" not in nodes.firewall(node)


def test_a_variable_that_ansible_would_not_read_is_refused(lab, node, ansible):
    (lab.folder / "own/group_vars").mkdir(parents=True)
    (lab.folder / "own/group_vars/kube_node.yml").write_text("unproxy_exclude_cidrs: [192.0.2.1]")
    (lab.folder / "own/reset.yml").write_text("- import_playbook: unproxy.kube.reset")
    said = ansible("ansible-playbook", "own/reset.yml", status=2)
    assert "Ansible does not read unproxy_exclude_cidrs from" in said
    assert nodes.kube_proxy_state(node)


def test_kubesprays_group_variables_reach_the_modules(lab, node, ansible):
    """Bad values, since the module names each one before it changes anything."""
    names = ["kube_vip_address", "kube_service_addresses", "kube_service_addresses_ipv6"]
    given = {name: f"bad-{name}." for name in names} | {"kube_proxy_exclude_cidrs": ["bad-list"]}
    (lab.folder / "group_vars").mkdir()
    (lab.folder / "group_vars/k8s_cluster.json").write_text(json.dumps(given))
    said = ansible(*RESET, status=2)
    assert [name for name in names if f"bad-{name}." not in said] == []
    assert "bad-list" in said
