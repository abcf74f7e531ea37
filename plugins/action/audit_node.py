# SPDX-License-Identifier: Apache-2.0
"""Private: asks a host which machine it is. The audit's next task there reports any failure."""

from __future__ import annotations

from typing import Any

from ansible.module_utils.parsing.convert_bool import boolean

from ..plugin_utils import run_state, variables
from ..plugin_utils.action import BinaryAction
from ..plugin_utils.untrusted import Result


class ActionModule(BinaryAction):
    MODULE = "rollout_node"
    RETURNS = ("found",)

    def act(self, task_vars: dict[str, Any]) -> Result:
        machine = self.attempt(task_vars, {}).get("found", [{}])[0].get("machine")
        names = ["unproxy_node_name", "unproxy_kubespray"]
        node, said = variables.read(self, names, task_vars).values()
        found = machine and {
            "node": str(node),
            "machine": machine,
            "inventory": variables.without_blanks(self._task.args["kubespray"]),
            "is_kubesprays": None if said is None else boolean(said, strict=False),
        }
        run_state.write(f"machine {task_vars['inventory_hostname']}", found)
        return {"changed": False}
