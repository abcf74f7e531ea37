# SPDX-License-Identifier: Apache-2.0
"""Private: one step of a rollout on a node. It never fails, so a rollback can always follow."""

from __future__ import annotations

from typing import Any

from ..plugin_utils import ledger
from ..plugin_utils.kept_binary import KeptBinaryAction
from ..plugin_utils.untrusted import Result


class ActionModule(KeptBinaryAction):
    MODULE = "rollout_node"
    RETURNS = ("sighting",)

    def act(self, task_vars: dict[str, Any]) -> Result:
        visit, run, entry = (
            self._task.args["visit"],
            ledger.run(),
            ledger.host(self._task.args["host"]),
        )
        if not entry:
            return {"skipped": True, "changed": False}
        entry.setdefault("seen", {}).pop(visit, None)
        result: Result = {"skipped": True, "changed": False}
        if not run.get("ended") and visit in entry.get("ticket", {}).get("visits", []):
            result = self.attempt(task_vars, {"call": {"visit": visit, "run": run, "host": entry}})
            lost = {"error": result["msg"], "unreachable": result.pop("unreachable", False)}
            entry["seen"][visit] = result.pop("sighting", lost)
            result["msg"] = entry["seen"][visit]["error"] or ""
            result.pop("failed", None)
        ledger.write_host(entry)
        return result
