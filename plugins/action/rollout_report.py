# SPDX-License-Identifier: Apache-2.0
"""Private: says how a rollout ended, writes `unproxy_report`, and fails if the run stopped."""

from __future__ import annotations

from typing import Any

from ..plugin_utils import report_file, rollout_outcome, run_state, screen, tables
from ..plugin_utils.untrusted import Result, TextAction


class ActionModule(TextAction):
    _requires_connection = False

    def act(self, task_vars: dict[str, Any]) -> Result:
        hosts = rollout_outcome.members(task_vars["ansible_play_batch"])
        report = rollout_outcome.final(hosts, bool(self._task.check_mode))
        cursor, nodes = run_state.cursor(), report["nodes"]
        cursor.next, cursor.keeps_binaries = None, False
        cursor.save()
        paths, problems = report_file.write_all(hosts, report)
        lines = [*report["messages"], *(f"Report: {path}" for path in paths), *problems]
        match cursor.operation:
            case "rehearse":
                table = tables.rehearsal(nodes)
            case "verify":
                table = tables.verification(nodes)
            case _:
                table = tables.rollout(nodes, report["check_mode"])
        if not report["failed"]:
            lines = [*table, "", *lines]
        elif any(map(_was_tried, nodes.values())):
            lines = [*lines, "", *table]
        return screen.closing(lines, report["failed"] or bool(problems))


def _was_tried(node: dict[str, Any]) -> bool:
    return any([node["started"], node["rehearsal"], node["verified"], node["traffic"]["clients"]])
