# SPDX-License-Identifier: Apache-2.0
"""Private: the table that closes a reset."""

from __future__ import annotations

from typing import Any

from ..plugin_utils import screen, tables
from ..plugin_utils.untrusted import Result, TextAction


class ActionModule(TextAction):
    _requires_connection = False

    def act(self, task_vars: dict[str, Any]) -> Result:
        def results(name: str) -> tuple[str, Result, Result]:
            own = task_vars["hostvars"][name]
            return name, own.get("_unproxy_ipvs", {}), own.get("_unproxy_netfilter", {})

        nodes = map(results, task_vars["ansible_play_hosts_all"])
        table = tables.purges(nodes, bool(self._task.check_mode))
        return screen.closing(table, False)
