# SPDX-License-Identifier: Apache-2.0
"""Private: ends a host's listening, and removes the binaries that a rollout kept there."""

from __future__ import annotations

from typing import Any

from ansible import constants
from ansible.errors import AnsibleError

from ..plugin_utils import run_state, screen
from ..plugin_utils.kept_binary import FOLDER, KeptBinaryAction
from ..plugin_utils.untrusted import Result


class ActionModule(KeptBinaryAction):
    MODULE = "rollout_node"

    def act(self, task_vars: dict[str, Any]) -> Result:
        """It never fails, so that the report follows."""
        host, left = self._task.delegate_to, []
        if run_state.is_listening(host):
            result = self.attempt(task_vars, {"stop_listening": True})
            run_state.note_listening(host, is_listening=False)
            if result.get("failed") or result.get("unreachable"):
                left.append("a harmless nftables table, unproxy-traffic or unproxy-hold,")
        if run_state.has_binaries(host) and not self._remove_binaries():
            left.append(FOLDER)
        lines = (f"[WARNING]: {host}: {it} stays until the next rollout or reboot" for it in left)
        screen.show(lines, constants.COLOR_WARN)
        return {"changed": False}

    def _remove_binaries(self) -> bool:
        try:
            return not self._low_level_execute_command(f"rm -rf {FOLDER}")["rc"]
        except AnsibleError:
            return False
