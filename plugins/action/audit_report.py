# SPDX-License-Identifier: Apache-2.0
"""Private: the audit's table and answers, and its `unproxy_report`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from ..plugin_utils import node_action, notices, readiness, report_file, run_state, tables
from ..plugin_utils.closing import ClosingAction
from ..plugin_utils.untrusted import Result


class ActionModule(ClosingAction):
    def act(self, task_vars: dict[str, Any]) -> Result:
        hostvars, name = task_vars["hostvars"], self._task.args["report"]
        nodes = {
            host: _for_the_report(hostvars[host].get("unproxy_audit_result", {}))
            for host in task_vars["ansible_play_hosts_all"]
        }
        notices.show_new({host: info.get("warnings", []) for host, info in nodes.items()})
        cluster = run_state.read("audit") or {}
        skipped = {host: run_state.read(f"skipped {host}") or [] for host in nodes}
        sight = readiness.Sight(nodes, cluster or None, skipped)
        lines = [*_heading(cluster), "", *tables.audit(nodes, cluster.get("mismatches", {}))]
        if disagreements := cluster.get("disagreements", []):
            lines += ["", *disagreements]
        if unfinished := cluster.get("unfinished", []):
            lines += ["", "A rollout is unfinished.", *unfinished]
        else:
            lines += readiness.lines(sight)
        answers = {} if unfinished else readiness.answers(sight)
        report = {
            "playbook": "audit",
            "failed": any(it.get("failed") or it.get("unreachable") for it in nodes.values()),
            "cluster": cluster.get("cluster"),
            "hazards": cluster.get("hazards"),
            "answers": {change: asdict(answer) for change, answer in answers.items()},
            "nodes": nodes,
            "unfinished": unfinished,
            "disagreements": disagreements,
        }
        paths, problems = report_file.write_all([{"report": name}], report)
        lines += [*(f"Report: {path}" for path in paths), *problems]
        return self.fail(lines) if problems else self.succeed(lines)


def _heading(cluster: Result) -> list[str]:
    if cluster:
        return list(cluster["heading"])
    causes = (f"[api] {cause}" for cause in run_state.cursor().errors)
    return ["The API server was not reached, so only the nodes were looked at.", *causes]


def _for_the_report(result: Result) -> Result:
    """What Ansible adds for debugging may quote anything that the host printed."""
    added = ("exception", "invocation", "module_stdout", "module_stderr", "deprecations")
    kept = {key: value for key, value in result.items() if key not in added}
    if node_action.WARNINGS in kept:
        kept["warnings"] = kept.pop(node_action.WARNINGS)
    return kept
