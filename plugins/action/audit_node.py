# SPDX-License-Identifier: Apache-2.0
"""Private: asks a host which machine it is. The audit's next task there reports any failure."""

from __future__ import annotations

from typing import Any

from ..plugin_utils import run_state, variables
from ..plugin_utils.action import BinaryAction
from ..plugin_utils.untrusted import Result


class ActionModule(BinaryAction):
    MODULE = "rollout_node"
    RETURNS = ("found",)

    def act(self, task_vars: dict[str, Any]) -> Result:
        machine = self.attempt(task_vars, {}).get("found", [{}])[0].get("machine")
        (node,) = variables.read(self, ["unproxy_node_name"], task_vars).values()
        found = machine and {"node": str(node), "machine": machine}
        run_state.write(f"machine {task_vars['inventory_hostname']}", found)
        return {"changed": False}
