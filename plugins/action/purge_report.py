# SPDX-License-Identifier: Apache-2.0
"""Private: the table that closes a reset."""

from __future__ import annotations

from typing import Any

from ..plugin_utils import node_action, notices, tables
from ..plugin_utils.closing import ClosingAction
from ..plugin_utils.untrusted import Result


class ActionModule(ClosingAction):
    def act(self, task_vars: dict[str, Any]) -> Result:
        def results(name: str) -> tuple[str, Result, Result]:
            own = task_vars["hostvars"][name]
            return name, own.get("_unproxy_ipvs", {}), own.get("_unproxy_netfilter", {})

        nodes = list(map(results, task_vars["ansible_play_hosts_all"]))
        warnings = {
            name: [warning for purge in purges for warning in purge.get(node_action.WARNINGS, [])]
            for name, *purges in nodes
        }
        notices.show_new(warnings)
        return self.succeed(tables.purges(nodes, bool(self._task.check_mode)))
