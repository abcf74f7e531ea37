"""The file of `unproxy_report`."""

import json

import pytest

from lab.tools import ROOT
from plugins.plugin_utils import report_file

TARGET = {"address": "10.96.0.10:53", "protocol": "udp", "kind": "cluster", "service": "a/dns"}
PROBE = {"origin": "pod", "target": TARGET}


def node(**status):
    return report_file.node({"spec": {"node": "a", "status": status}}, {})


def test_a_host_that_never_answered_has_every_key_of_format_1():
    fixture = json.loads((ROOT / "tests/fixtures/report-1.json").read_text())["nodes"]["node1"]
    found = report_file.node({"name": "a"}, {})
    assert found.keys() >= fixture.keys()
    assert (found["state"], found["verified"], found["ended"]) == ("unchanged", [], None)


def test_the_purges_add_up_and_a_count_of_zero_is_given():
    kept = [{"object": "chain", "reason": "it is in use"}]
    purges = [
        {"removed": {"sets": 2, "flows": 1}, "connections": {"carried": 3}, "kept": kept},
        {"removed": {"flows": 4}, "kept": kept, "backups": ["/etc/rules.bak"]},
    ]
    found = node(purges=purges)
    assert found["removed"] == {"sets": 2, "flows": 5}
    assert found["connections"] == {"kept": 0, "carried": 3, "lost": 0}
    assert (found["kept"], found["backups"]) == (kept, ["/etc/rules.bak"])


@pytest.mark.parametrize(
    ("rehearsal", "expected"),
    [
        (None, None),
        ("passed", {"result": "passed"}),
        ({"not_rehearsed": "no probe"}, {"result": "not rehearsed", "reason": "no probe"}),
        (
            {"failed": [{"probe": PROBE, "error": "silent"}]},
            {"result": "failed", "failed": [{"from": "pod", **TARGET, "error": "silent"}]},
        ),
    ],
)
def test_a_rehearsal_has_one_of_three_results(rehearsal, expected):
    assert node(rehearsal=rehearsal)["rehearsal"] == expected


def test_times_are_in_utc():
    assert node(started=86400)["started"] == "1970-01-02T00:00:00Z"


def test_each_file_is_written_once_and_one_that_fails_stops_no_other(tmp_path):
    taken, good = tmp_path / "folder", tmp_path / "report.json"
    taken.mkdir()
    hosts = [{"report": taken}, {"report": good}, {"report": str(good)}, {}]
    written, failures = report_file.write_all(hosts, {"failed": False})
    assert written == [good]
    assert failures == [f"unproxy_report: cannot write the file {taken}: Is a directory"]
    assert json.loads(good.read_text()).items() >= {"format": 1, "failed": False}.items()
    assert sorted(tmp_path.iterdir()) == [taken, good], "a draft was left"


def test_a_file_that_cannot_be_written_is_known_beforehand(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "file").touch()
    for name in (tmp_path, tmp_path / "missing/report", tmp_path / "file/report"):
        assert report_file.problems(name) == [f"unproxy_report: cannot write the file {name}"]
    for name in ("", None, "~/report", tmp_path / "file"):
        assert report_file.problems(name) == []
