# SPDX-License-Identifier: Apache-2.0
"""Private: says how a rollout ended, writes `unproxy_report`, and fails if the run stopped."""

from __future__ import annotations

from typing import Any

from ..plugin_utils import inventory, report_file, rollout_outcome, run_state, tables
from ..plugin_utils.closing import ClosingAction
from ..plugin_utils.untrusted import Result


class ActionModule(ClosingAction):
    def act(self, task_vars: dict[str, Any]) -> Result:
        hosts = rollout_outcome.members(task_vars["ansible_play_batch"])
        report = rollout_outcome.final(hosts, bool(self._task.check_mode))
        cursor, nodes = run_state.cursor(), report["nodes"]
        cursor.next, cursor.keeps_binaries = None, False
        cursor.save()
        report["outside"] = sorted(set(inventory.fleet(task_vars)) - nodes.keys())
        paths, problems = report_file.write_all(hosts, report)
        lines = [*report["messages"], *(f"Report: {path}" for path in paths), *problems]
        match cursor.operation:
            case "rehearse":
                table = tables.rehearsal(nodes)
            case "verify":
                table = tables.verification(nodes)
            case _:
                table = tables.rollout(nodes, report["check_mode"])
        table += tables.outside(report["outside"])
        if not report["failed"]:
            lines = [*table, "", *lines]
        elif any(map(_was_tried, nodes.values())):
            lines = [*lines, "", *table]
        return self.fail(lines) if report["failed"] or problems else self.succeed(lines)


def _was_tried(node: dict[str, Any]) -> bool:
    return any([node["started"], node["rehearsal"], node["verified"], node["traffic"]["clients"]])
