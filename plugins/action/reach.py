# SPDX-License-Identifier: Apache-2.0
"""Private: whether a host answers. `raw` would leave the host's SSH banner as a template."""

from __future__ import annotations

from typing import Any

from ..plugin_utils.untrusted import Result, TextAction


class ActionModule(TextAction):
    def act(self, task_vars: dict[str, Any]) -> Result:
        self._low_level_execute_command("true", sudoable=False)
        return {"changed": False}
