"""The audit's answers."""

from plugins.plugin_utils import readiness
from plugins.plugin_utils.readiness import Sight


def findings(*checks, warnings=()):
    refusals = [{"check": it, "problem": "it is so", "remedy": "Change it"} for it in checks]
    return {"refusals": refusals, "warnings": list(warnings)}


def node(mode="ipvs", **fields):
    return {
        "processes": [{"mode": mode}] if mode else [],
        "hazards": {},
        "kernel": "5.4",
        "supported_modes": ["iptables", "ipvs", "nftables"],
        "foreign_ipvs_services": [],
    } | fields


def cluster(mode="ipvs", other_nodes=(), **checks):
    return {"mode": mode, "checks": checks, "other_nodes": other_nodes, "mismatches": {}}


def test_the_steps_are_numbered_with_the_inventory_last_and_then_the_commands():
    hazards = {"remove": findings("accept_rules", warnings=["mind this"])}
    nodes = {"a": node(hazards=hazards), "b": node(hazards=hazards)}
    lines = readiness.lines(Sight(nodes, cluster(remove=findings("inventory", "replacement"))))
    assert lines[1:12] == [
        "Can kube-proxy be removed? Not yet. These steps remain, in order:",
        "  1. [replacement] it is so. Change it.",
        "  2. [accept_rules] a, b: it is so. Change it.",
        "  3. [inventory] it is so. Change it.",
        "  4. Run ansible-playbook unproxy.kube.rehearse",
        "  5. Run ansible-playbook unproxy.kube.remove",
        "  Note: a, b: mind this",
        "",
        "Can kube-proxy switch to nftables mode? Yes.",
        "  1. Run ansible-playbook unproxy.kube.switch_mode -e unproxy_mode=nftables",
        "",
    ]
    assert "switch to ipvs" not in "".join(lines)


def test_what_was_not_seen_gives_no_yes():
    for sight, doubt in [
        (Sight({"a": node()}, None), "no API server answered"),
        (Sight({"a": node(), "b": {"unreachable": True}}, cluster()), "b was not looked at"),
        (Sight({"a": node()}, cluster(other_nodes=["c"])), "c was not looked at"),
    ]:
        assert {it.possible for it in readiness.answers(sight).values()} == {"unknown"}
        assert doubt in readiness.lines(sight)[1]


def test_a_node_that_cannot_start_a_mode_holds_up_only_that_switch():
    foreign = [{"service": "192.0.2.1:6443", "excluded": True}]
    for unable in (node(supported_modes=["iptables"]), node(foreign_ipvs_services=foreign)):
        found = readiness.answers(Sight({"a": unable}, cluster()))
        assert [it.possible for it in found.values()] == ["yes", "not yet", "yes"]


def test_a_check_of_the_cluster_is_skipped_only_by_all_hosts():
    nodes, seen = {"a": node(), "b": node()}, cluster(remove=findings("replacement"))
    for hosts, possible in [("a", "not yet"), ("ab", "yes")]:
        sight = Sight(nodes, seen, {host: ["replacement"] for host in hosts})
        assert readiness.answers(sight)["remove"].possible == possible


def test_a_kube_proxy_without_a_daemon_set_has_answers_and_none_at_all_has_none():
    assert readiness.answers(Sight({"a": node()}, cluster(None)))["nftables"].possible == "yes"
    (_, line) = readiness.lines(Sight({"a": node(None)}, cluster(None)))
    assert line.startswith("No kube-proxy runs in this cluster")
