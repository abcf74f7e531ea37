# SPDX-License-Identifier: Apache-2.0
"""Private: the audit's table, and its `unproxy_report`."""

from __future__ import annotations

from typing import Any

from ..plugin_utils import report_file, run_state, screen, tables
from ..plugin_utils.untrusted import Result, TextAction


class ActionModule(TextAction):
    _requires_connection = False

    def act(self, task_vars: dict[str, Any]) -> Result:
        hostvars, name = task_vars["hostvars"], self._task.args["report"]
        nodes = {
            host: _without_module_output(hostvars[host].get("unproxy_audit_result", {}))
            for host in task_vars["ansible_play_hosts_all"]
        }
        cluster = run_state.read("audit") or {}
        hazards, unfinished = cluster.get("hazards"), cluster.get("unfinished", [])
        lines = tables.audit(nodes, hazards, cluster.get("mismatches", {}))
        if hazards is None:
            lines += ["", "The API server was not reached, so only the nodes were looked at."]
            lines += [f"[api] {cause}" for cause in run_state.cursor().errors]
        if unfinished:
            lines += ["", "A rollout is unfinished.", *unfinished]
        if disagreements := cluster.get("disagreements", []):
            lines += ["", *disagreements]
        failed = any(it.get("failed") or it.get("unreachable") for it in nodes.values())
        report = {"playbook": "audit", "failed": failed, "hazards": hazards, "nodes": nodes}
        paths, problems = report_file.write_all(
            [{"report": name}], report | {"unfinished": unfinished, "disagreements": disagreements}
        )
        lines += [*(f"Report: {path}" for path in paths), *problems]
        return screen.closing(lines, bool(problems))


def _without_module_output(result: Result) -> Result:
    """What Ansible adds for debugging may quote anything that the host printed."""
    added = ("exception", "invocation", "module_stdout", "module_stderr", "deprecations")
    return {key: value for key, value in result.items() if key not in added}
