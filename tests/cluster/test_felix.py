"""Moving Felix with kube-proxy. Calico's objects and its rules are stand-ins."""

import re
import subprocess

import pytest

from lab import replacements
from lab.api import path
from lab.baseline import pod_uids, unchanged
from lab.runs import AUDIT, SWITCH, killed_after_a_batch, yaml_file

CALICO = path("DaemonSet", "calico-node")
CONFIGURATIONS = path("FelixConfiguration", "", "", "crd.projectcalico.org/v1")
CUT_OFF = "They go when Felix moves"
# As Felix, it marks what it allows.
MARKS = """table ip calico {
  chain filter-cali-FORWARD {}
  chain forward { type filter hook forward priority 0; meta mark set mark or 0x10000; }
  chain input { type filter hook input priority 0; meta mark set mark or 0x10000; }
}"""


def fails_on(cluster, node):
    return yaml_file(cluster, {"fail": {}, "when": f"inventory_hostname == '{node}'"})


def variables(cluster):
    pods = cluster.pods("calico-node").items()
    return {node: pod["spec"]["containers"][0]["env"][0]["value"] for node, pod in pods}


def configurations(cluster):
    found = cluster.api.items(CONFIGURATIONS)
    return {it["metadata"]["name"]: it["spec"].get("nftablesMode") for it in found}


def test_kubesprays_variable_moves_batch_by_batch_and_back_in_a_rollback(cluster, play):
    cluster.install(replacements.calico(FELIX_NFTABLESMODE="Disabled"))
    strategy = cluster.api.get(CALICO)["spec"]["updateStrategy"]
    wanted = {"unproxy_mode": "nftables", "kube_network_plugin": "calico"}
    with unchanged(cluster):
        said = play(SWITCH, "--check", fails=True, **wanted)
    assert re.findall(r"^\w+: (?:Enabled|nftables)$", said, re.M) == [
        "calico_nftable_mode: Enabled",
        "kube_proxy_mode: nftables",
    ]

    wanted |= {"kube_proxy_mode": "nftables", "calico_nftable_mode": "Enabled"}
    first = pod_uids(cluster, "calico-node")
    said = play(SWITCH, fails=True, unproxy_after_batch=fails_on(cluster, "node3"), **wanted)
    assert "Felix moves to nftables too, on node1, node2, node3" in said
    assert variables(cluster) == {"node1": "Disabled", "node2": "Enabled", "node3": "Disabled"}
    second = pod_uids(cluster, "calico-node")
    assert [node for node in sorted(first) if first[node] != second[node]] == ["node2", "node3"]

    play(SWITCH, **wanted)
    cluster.await_rollout("calico-node")
    assert set(variables(cluster).values()) == {"Enabled"}
    assert pod_uids(cluster, "calico-node")["node2"] == second["node2"]
    found = cluster.api.get(CALICO)
    assert found["spec"]["updateStrategy"] == strategy
    assert "unproxy.kube" not in str(found)


def test_a_felix_configuration_moves_also_after_the_switch(cluster, play):
    own = replacements.felix("node.node3", None, logSeverityScreen="Debug")
    default = replacements.felix("default", False, nftablesMode="Disabled")
    cluster.install([*replacements.calico(), default, own])
    before = configurations(cluster)
    play(SWITCH, unproxy_mode="nftables", unproxy_move_felix=False, unproxy_serial="100%")
    assert configurations(cluster) == before

    failing = {"unproxy_after_batch": fails_on(cluster, "node2")}
    assert "Rolled back: node2" in play(SWITCH, fails=True, unproxy_mode="nftables", **failing)
    assert configurations(cluster) == before

    said = play(SWITCH, "--limit=node2,node3", unproxy_mode="nftables")
    assert "Felix has yet to follow on node1" in said
    assert configurations(cluster) == before | dict.fromkeys(
        ["node.node2", "node.node3"], "Enabled"
    )
    play(SWITCH, unproxy_mode="nftables")
    assert configurations(cluster) == {"default": "Enabled", "node.node3": None}
    assert "unproxy.kube" not in str(cluster.api.items(CONFIGURATIONS))


@pytest.mark.parametrize("number", [0, 1], ids=["nft", "legacy"])
def test_a_drop_policy_that_only_felix_overrules_is_refused(cluster, play, number):
    node = cluster.nodes[number]
    default = replacements.felix("default", False, nftablesMode=["Disabled", "Auto"][number])
    cluster.install([*replacements.calico(), default])
    own = "PATH=/run/lab/bin:$PATH\n"
    rules = [
        "-j cali-FORWARD",
        "-m comment --comment cali:x -m mark --mark 0x10000/0x10000 -j ACCEPT",
        "-i cali+ -j ACCEPT",
        "-o cali+ -j ACCEPT",
    ]

    def change(verb, some):
        node.sh(own + "\n".join(f"iptables {verb} FORWARD {it}" for it in some))

    def refuses():
        said = cluster.playbook(SWITCH, "--check", f"--limit={node.name}", unproxy_mode="nftables")
        return CUT_OFF in said.stdout

    node.sh(own + "iptables -N cali-FORWARD; iptables -P FORWARD DROP")
    try:
        change("-A", rules[:2])
        assert refuses()
        # With Auto, Felix moves whatever the variable says.
        assert (CUT_OFF in play(AUDIT, unproxy_move_felix=False)) == (number == 1)
        assert CUT_OFF in play(AUDIT)
        change("-A", rules[2:])
        assert not refuses()
    finally:
        for rule in rules:
            node.sh(f"{own}iptables -D FORWARD {rule} || true")
        node.sh(own + "iptables -X cali-FORWARD; iptables -P FORWARD ACCEPT")


def test_rules_that_felix_appends_are_refused_and_the_audit_says_so(cluster, play):
    default = replacements.felix("default", False, chainInsertMode="Append")
    cluster.install([*replacements.calico(), default])
    refusal = "Calico's chainInsertMode is Append"
    assert refusal in play(SWITCH, "--check", fails=True, unproxy_mode="nftables")
    assert refusal in play(AUDIT).partition("switch to nftables mode?")[2]


def test_the_hold_ends_with_the_run(cluster, play):
    node = cluster.nodes[1]
    default = replacements.felix("default", False, nftablesMode="Auto")
    cluster.install([*replacements.calico(), default])
    note = yaml_file(cluster, {"raw": "nft list tables >>/run/tables"})
    node.run("nft", MARKS)
    try:
        play(SWITCH, unproxy_mode="nftables", unproxy_serial="100%", unproxy_after_batch=note)
    finally:
        node.run("nft", "delete table ip calico")
    assert "unproxy-hold" in node.sh("cat /run/tables; rm /run/tables")
    assert "unproxy-hold" not in node.sh("nft list tables")


def test_without_felixs_rules_new_connections_wait_until_the_deadline(cluster, play):
    node = cluster.nodes[1]
    default = replacements.felix("default", False, nftablesMode="Auto", interfacePrefix="pod")
    cluster.install([*replacements.calico(), default])

    def connect(seconds):
        words = ["timeout", str(seconds), "bash", "-c", "</dev/tcp/10.96.0.80/80"]
        return cluster.pod(node).start(*words, stderr=subprocess.DEVNULL)

    node.run("nft", MARKS)
    try:
        with killed_after_a_batch(cluster, SWITCH, unproxy_mode="nftables"):
            node.run("nft", "delete table ip calico")
            late = connect(30)
            assert connect(0.9).wait() == 124
            node.run("nft", MARKS)
            assert late.wait() == 0
    finally:
        node.run("nft", "add table ip calico; delete table ip calico")
    assert connect(0.9).wait() == 124
    left = node.sh("nft list table ip unproxy-hold")
    past, count = re.subn(r'meta time < "\d{4}', 'meta time < "2020', left)
    assert count == left.count(" drop") == 3
    node.run("nft", "-f", "-", input=f"delete table ip unproxy-hold\n{past}")
    assert connect(5).wait() == 0
    cluster.module("netfilter_purge", node, keep_mode="nftables")
    assert "unproxy-hold" not in node.sh("nft list tables")
