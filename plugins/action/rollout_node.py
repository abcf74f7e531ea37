# SPDX-License-Identifier: Apache-2.0
"""Private: one task of a rollout on a node. It never fails, so a rollback can always follow."""

from __future__ import annotations

from typing import Any

from ..plugin_utils import identity, run_state
from ..plugin_utils.kept_binary import KeptBinaryAction
from ..plugin_utils.node_action import WARNINGS, WARNINGS_APART, with_named_diff
from ..plugin_utils.untrusted import Result


class ActionModule(KeptBinaryAction):
    MODULE = "rollout_node"
    RETURNS = ("found", WARNINGS)

    def act(self, task_vars: dict[str, Any]) -> Result:
        identity.require_live_controller()
        task, here = self._task.args["task"], self._task.delegate_to
        is_on_peer = task.startswith("peer_")
        entries = [run_state.host(name) for name in self._task.args["hosts"]]
        if is_on_peer:
            entries = run_state.awaiting_peer(entries, task, here)
        # A restore ends an outage, and does not wait for a host that is down.
        if run_state.cursor().operation == "restore" and (is_on_peer or task == "check"):
            self.connect_only_once()
        hosts = list(map(_for_peer if is_on_peer else run_state.for_call, entries))
        call = {"task": task, "run": run_state.read("run"), "hosts": hosts}
        result = with_named_diff(self.attempt(task_vars, {"call": call} | WARNINGS_APART), here)
        # The call that follows shows them, with all the hosts that share each.
        warnings = result.pop(WARNINGS, [])
        if self._task.check_mode and task == "check":
            entries[0]["forecast"] = {
                it: result.pop(it) for it in ("changed", "diff") if it in result
            }
        lost = {"error": result["msg"], "unreachable": result.pop("unreachable", False)}
        found = result.pop("found", [lost] * len(entries))
        for entry, own in zip(entries, found, strict=True):
            entry["results"][task] = own
            told = [f"on {here}, {it}" for it in warnings] if is_on_peer else warnings
            entry["warnings"] = list(dict.fromkeys([*entry.get("warnings", []), *told]))
            if "traffic" in own and not is_on_peer:
                has_tables = own["traffic"]["is_listening"] or own.get("is_holding")
                run_state.note_listening(entry["name"], is_listening=bool(has_tables))
            run_state.write_host(entry | ({"last_peer": here} if is_on_peer else {}))
        result.pop("failed", None)
        errors = dict.fromkeys(it["error"] for it in found if it["error"])
        steps = ", ".join(f"{task} {it['name']}" for it in entries)
        return {"changed": False} | result | {"msg": "; ".join(errors), "step": steps}


def _for_peer(entry: run_state.Entry) -> run_state.Entry:
    """Of a host's results, its peer needs only what has fallen silent."""
    silent = entry["results"].get("after", {}).get("traffic", {}).get("silent", [])
    return run_state.for_call(entry) | {"results": {"after": {"traffic": {"silent": silent}}}}
