# SPDX-License-Identifier: Apache-2.0
"""A module that looks at its own host. Ansible names no host with a warning or a diff."""

from __future__ import annotations

from typing import Any

from . import role_words
from .action import BinaryAction
from .untrusted import Result

# As in src/ansible. From ansible-core 2.22 an action can no longer change a module's `warnings`.
WARNINGS = "node_warnings"
WARNINGS_APART = {"_ansible_unproxy_warnings_apart": True}
ROLES_WITH_A_SUMMARY = ("unproxy.kube.audit", "unproxy.kube.common")


class NodeAction(BinaryAction):
    def act(self, task_vars: dict[str, Any]) -> Result:
        if self._task.async_val:
            return super().act(task_vars)
        host = self._task.delegate_to or task_vars["inventory_hostname"]
        result = with_named_diff(self.execute(task_vars, self._task.args | WARNINGS_APART), host)
        if self._task._role and self._task._role.get_name() in ROLES_WITH_A_SUMMARY:
            if result.get("failed"):
                result["msg"] = role_words.of(str(result.get("msg")))
        elif WARNINGS in result:
            named = [f"{host}: {warning}" for warning in result.pop(WARNINGS)]
            result["warnings"] = [*(result.get("warnings") or []), *named]
        return result


def with_named_diff(result: Result, host: str) -> Result:
    if parts := result.get("diff"):
        result["diff"] = [{"prepared": f"{host}:\n{part['prepared']}"} for part in parts]
    return result
