"""The tables that close a playbook run."""

import re

import pytest

from plugins.plugin_utils import report_file, tables

KEPT = {"kept": [{"object": "chain X", "reason": "it is in use"}]}
UNCHANGED = {"changed": False}


def cells(line):
    return re.split(" {2,}", line)


def node(**fields):
    return report_file.node({}, {}) | fields


def test_two_purges_make_one_row_in_aligned_columns():
    ipvs = {"changed": True, "removed": {"addresses": 1, "flows": 1}} | KEPT
    netfilter = {"changed": True, "removed": {"flows": 2, "ipvs_services": 1}} | KEPT
    nodes = [("worker10", ipvs, netfilter), ("a", UNCHANGED, UNCHANGED)]
    assert tables.purges(nodes, check_mode=False) == [
        "NODE      RESULT     REMOVED                             KEPT",
        "a         unchanged  -                                   -",
        "worker10  purged     1 address, 3 flows, 1 ipvs service  1",
        "",
        "worker10:",
        "  kept chain X: it is in use",
    ]
    heading, _, row, *_ = map(cells, tables.purges(nodes, check_mode=True))
    assert (heading[2], row[1]) == ("TO REMOVE", "would purge")


@pytest.mark.parametrize(
    ("second", "outcome"),
    [
        ({}, "not run"),
        ({"skipped": True}, "not run"),
        ({"failed": True, "msg": "busy"}, "failed"),
        ({"failed": True, "unreachable": True}, "unreachable"),
    ],
)
def test_half_a_purge_is_not_shown_as_purged(second, outcome):
    row = tables.purges([("a", {"changed": True}, second)], check_mode=False)[1]
    assert cells(row)[1] == outcome


def test_a_note_that_many_nodes_share_is_given_once():
    nodes = [(name, KEPT, UNCHANGED) for name in "abcdefg"]
    notes = tables.purges(nodes, check_mode=False)[1 + len(nodes) :]
    assert notes == ["", "a, b, c, d, e and 2 more:", "  kept chain X: it is in use"]


def test_an_audit_claims_nothing_of_a_node_that_it_did_not_see():
    _, row = tables.audit({"a": {"unreachable": True}}, {})
    assert cells(row) == ["a", "?", "?", "?", "unreachable", "?"]


def test_a_rollout_shows_a_node_as_verified_only_by_its_probes():
    nodes = {
        "a": node(state="done", verified=[{"from": "pod"}, {"from": "host"}, {"from": "pod"}]),
        "b": node(state="done"),
        "c": node(state="rolled_back"),
        "d": node(state="pending"),
    }
    assert [cells(row)[1:3] for row in tables.rollout(nodes, check_mode=False)[1:]] == [
        ["done", "1 host, 2 pod"],
        ["done", "not verified"],
        ["rolled back", "-"],
        ["not begun", "-"],
    ]
    assert cells(tables.rollout(nodes, check_mode=True)[4])[1] == "would change"


def test_a_rollout_leaves_its_counts_to_the_report_and_has_no_empty_column():
    nodes = {"a": node(state="pending", removed={"chains": 31})}
    assert tables.rollout(nodes, check_mode=True) == ["NODE  RESULT", "a     would change"]


def test_open_connections_are_noted_without_the_counts_of_zero():
    nodes = {"a": node(connections={"kept": 2, "carried": 0, "lost": 1}), "b": node()}
    notes = tables.rollout(nodes, check_mode=False)[3:]
    assert notes == ["", "a:", "  open connections: 2 kept, 1 lost"]


def test_real_connections_are_counted_and_a_node_without_any_is_idle():
    def traffic(before, after):
        keys = ("seen", "answered", "unnamed")
        counts = [it and dict(zip(keys, it, strict=True)) for it in (before, after)]
        return node(traffic={"before": counts[0], "after": counts[1], "clients": []})

    nodes = {
        "a": traffic((9, 8, 5), (3, 3, 0)),
        "b": traffic((9, 9, 0), None),
        "c": traffic((0, 0, 0), (0, 0, 0)),
        "d": node(),
    }
    lines = tables.rollout(nodes, check_mode=False)
    expected = ["8 of 9 before, 3 of 3 after", "9 of 9", "idle", "-"]
    assert [cells(row)[-1] for row in lines[1:5]] == expected
    assert lines[-1] == "  5 connections came from clients that could not be listed"


def test_a_rehearsal_that_did_not_happen_says_why():
    nodes = {
        "a": node(rehearsal={"result": "passed"}),
        "b": node(rehearsal={"result": "failed", "failed": [{}]}),
        "c": node(state="not_ready"),
    }
    assert [cells(row)[1:3] for row in tables.rehearsal(nodes)[1:]] == [
        ["passed", "-"],
        ["failed", "1 probe would fail"],
        ["not rehearsed", "not ready"],
    ]
