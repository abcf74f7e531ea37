# SPDX-License-Identifier: Apache-2.0
"""Private: notes for which hosts the operator's own tasks begin, or how they ended on a host."""

from __future__ import annotations

from typing import Any

from ..plugin_utils import run_state
from ..plugin_utils.untrusted import Result, TextAction


class ActionModule(TextAction):
    _requires_connection = False

    def act(self, task_vars: dict[str, Any]) -> Result:
        if "which" not in self._task.args:
            run_state.write("batch", list(task_vars["ansible_play_batch"]))
            cursor = run_state.cursor()
            cursor.is_new_batch = False
            cursor.save()
            return {"changed": False}
        which = self._task.args["which"]
        ended: object = run_state.PASSED
        if self._task.args.get("failed"):
            # Not through a template: it may quote a node.
            result = task_vars.get("ansible_failed_result") or {}
            # From ansible-core 2.21 only the task tells, and its result is not censored.
            task = task_vars.get("ansible_failed_task") or {}
            is_secret = task.get("no_log") or result.get("_ansible_no_log") or "censored" in result
            said = "see above" if is_secret else result.get("msg") or "see above"
            ended = {"failed": f"{self._task.args['failed']}: {said}"}
        entry = run_state.host(task_vars["inventory_hostname"])
        notes = entry.setdefault("notes", {})
        if notes.get(which, run_state.PASSED) == run_state.PASSED:
            notes[which] = ended
        run_state.write_host(entry)
        return {"changed": False}
