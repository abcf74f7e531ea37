# SPDX-License-Identifier: Apache-2.0
"""Private: removes the binaries that a rollout kept on a host."""

from __future__ import annotations

from typing import Any

from ansible.errors import AnsibleError

from ..plugin_utils.kept_binary import FOLDER
from ..plugin_utils.untrusted import Result, TextAction


class ActionModule(TextAction):
    def act(self, task_vars: dict[str, Any]) -> Result:
        """It never fails, so that the report follows."""
        try:
            stays = self._low_level_execute_command(f"rm -rf {FOLDER}")["rc"]
        except AnsibleError:
            stays = True
        warning = f"{FOLDER} stays on {self._task.delegate_to} until its next rollout or reboot"
        return {"changed": False, "warnings": [warning] if stays else []}
