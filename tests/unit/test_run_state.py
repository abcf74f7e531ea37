"""Where a run goes when no API host answers, and what it then tells the operator."""

import pytest

from plugins.plugin_utils import rollout_outcome, run_state
from plugins.plugin_utils.run_state import PASSED, Cursor


def begin_batch(always_after_batch=(), notes=()):
    settings = {"task_files": {"always_after_batch": list(always_after_batch)}}
    run_state.write_host({"name": "a", "settings": settings, "notes": dict.fromkeys(notes, PASSED)})
    run_state.write("batch", ["a"])
    return Cursor(operation="remove", next="begin", is_new_batch=True, if_lost="stop")


def stages_after_lost_calls(cursor):
    stages = []
    while cursor.next != "report" and len(stages) < 10:
        cursor.errors = ["one: refused", f"two: silent at {cursor.next}"]
        cursor.lose_call()
        stages.append(cursor.next)
    cursor.save()
    return stages


def test_a_run_that_has_not_begun_has_only_its_report_left():
    assert run_state.cursor().is_due("report")
    assert (run_state.batch(), run_state.host("a")) == ([], {})


@pytest.mark.parametrize(
    ("files", "notes", "stages"),
    [
        ([], ["before_batch"], ["stop", "stop", "report"]),
        (["undo.yml"], ["before_batch"], ["stop", "stop", "close", "report"]),
        (["undo.yml"], [], ["stop", "stop", "report"]),
        (["undo.yml"], ["before_batch", "always_after_batch"], ["stop", "stop", "report"]),
    ],
)
def test_a_rollback_is_tried_twice_and_the_operators_last_tasks_run_once(files, notes, stages):
    assert stages_after_lost_calls(begin_batch(files, notes)) == stages


def test_after_a_lost_call_no_batch_begins_and_no_host_acts_on_old_orders():
    cursor = begin_batch()
    assert cursor.has_tasks("begin")
    assert cursor.is_due("finish")
    cursor.lose_call()
    assert cursor.is_due("stop")
    assert not cursor.has_tasks("stop")
    assert not cursor.is_due("finish")


def test_the_next_task_finds_the_cursor_as_it_was():
    cursor = begin_batch()
    stages_after_lost_calls(cursor)
    assert run_state.cursor() == cursor


def test_any_name_of_a_host_stays_within_the_runs_folder():
    names = ["../cursor", "cursor", "a/b", "A/B", "x" * 300]
    for name in names:
        run_state.write_host({"name": name})
        run_state.note_binaries(name)
    assert [run_state.host(name)["name"] for name in names] == names
    assert run_state.hosts_to_tidy() == set(names)
    assert run_state.cursor() == Cursor()


def test_the_next_peer_probes_only_where_the_last_was_not_reached():
    def entry(name, **results):
        return {"name": name, "spec": {"tasks": ["peer"], "peers": ["p"]}, "results": results}

    entries = [
        entry("untried"),
        entry("unreached", peer={"unreachable": True}),
        entry("tried", peer={"unreachable": False}),
    ]
    assert run_state.awaiting_peer(entries, "peer", "p") == entries[:2]
    assert run_state.awaiting_peer(entries, "peer", "another") == []
    assert run_state.awaiting_peer(entries, "another", "p") == []


def test_an_unanswered_run_fails_and_names_its_changed_nodes_first():
    run_state.write("outcome", {"failed": False, "messages": ["All is well."]})
    run_state.write("in doubt", ["a"])
    stages_after_lost_calls(begin_batch())
    report = rollout_outcome.final(run_state.batch(), check_mode=False)
    first, cause, _ = report["messages"]
    assert report["failed"]
    assert first.startswith("a MAY HAVE NO SERVICES")
    assert cause == "[api] one: refused; two: silent at stop"


def test_a_run_that_loses_its_first_call_says_that_nothing_changed():
    assert stages_after_lost_calls(Cursor(operation="remove", next="survey")) == ["report"]
    report = rollout_outcome.final([], check_mode=False)
    assert (report["failed"], report["messages"][0]) == (True, "Refused, and nothing was changed.")


def test_only_the_final_report_can_say_that_a_run_succeeded():
    Cursor(operation="switch").save()
    run_state.write("outcome", {"failed": False, "messages": ["Done."]})
    assert rollout_outcome.so_far([], check_mode=False)["failed"]
    report = rollout_outcome.final([], check_mode=False)
    assert (report["playbook"], report["messages"]) == ("switch_mode", ["Done."])
    assert not report["failed"]


def test_the_report_gives_shared_settings_once_and_the_others_by_node():
    hosts = [
        {"name": name, "variables": {"unproxy_serial": 1, "unproxy_pause": pause}}
        for name, pause in (("a", 0), ("b", 5))
    ]
    report = rollout_outcome.so_far(hosts, check_mode=True)
    assert report["settings"] == {"unproxy_serial": 1}
    own = [node["settings"] for node in report["nodes"].values()]
    assert own == [{"unproxy_pause": 0}, {"unproxy_pause": 5}]
