# SPDX-License-Identifier: Apache-2.0
"""Private: the variables of `reset` and `audit`. A rollout has `rollout_settings`."""

from __future__ import annotations

from typing import Any

from ..plugin_utils import variables
from ..plugin_utils.closing import ClosingAction
from ..plugin_utils.untrusted import Result

NAMES = [name for role in ("common", "reset", "audit") for name in variables.DEFAULTS[role]]


class ActionModule(ClosingAction):
    def act(self, task_vars: dict[str, Any]) -> Result:
        if problems := variables.problems(self, task_vars):
            return self.refuse(f"[settings] {'; '.join(problems)}. Nothing was changed.")
        values = variables.read(self, NAMES, task_vars)
        return {"changed": False} | {name.removeprefix("unproxy_"): values[name] for name in NAMES}
