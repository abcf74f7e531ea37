# SPDX-License-Identifier: Apache-2.0
"""Private: asks a host which machine it is. The audit's next task there reports any failure."""

from __future__ import annotations

import re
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
        wanted = ("node_name", "kubespray", "restart_agents", "move_felix", "skip_checks")
        names = [f"unproxy_{it}" for it in wanted]
        node, said, restarts, moves, skipped = variables.read(self, names, task_vars).values()
        found = machine and {
            "node": str(node),
            "machine": machine,
            "inventory": variables.without_blanks(self._task.args["kubespray"]),
            "is_kubesprays": None if said is None else boolean(said, strict=False),
            "restarts_agents": boolean(restarts, strict=False),
            "moves_felix": boolean(moves, strict=False),
        }
        host = task_vars["inventory_hostname"]
        run_state.write(f"machine {host}", found)
        run_state.write(f"skipped {host}", re.findall(r"\w+", str(skipped)))
        return {"changed": False}
