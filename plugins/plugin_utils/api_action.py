# SPDX-License-Identifier: Apache-2.0
"""A task that loops over the control-plane hosts, until the API server answers one of them."""

from __future__ import annotations

from typing import Any

from . import variables
from .kept_binary import KeptBinaryAction
from .untrusted import Result


class ApiAction(KeptBinaryAction):
    MODULE = "rollout_cluster"
    RETURNS = ("reply",)

    @property
    def is_first_host(self) -> bool:
        return int(self._task.args["attempt"]) == 0

    @property
    def is_last_host(self) -> bool:
        return int(self._task.args["attempt"]) + 1 == int(self._task.args["api_hosts"])

    def ask(self, task_vars: dict[str, Any], **arguments: Any) -> Result:
        """It never fails. A result without `reply` has this host's error as its `msg`."""
        if not self.is_last_host:
            self.connect_only_once()
        connection = {key: self._for_api_host(key, task_vars) for key in ("kubeconfig", "context")}
        result = self.attempt(task_vars, connection | arguments)
        if result.pop("failed", False) | result.pop("unreachable", False):
            result["msg"] = f"{self._task.delegate_to}: {result['msg']}"
        return result

    def _for_api_host(self, key: str, task_vars: dict[str, Any]) -> Any:
        """That host's value in the inventory, unless a play or a role's parameter overrides it."""
        name, hostvars = f"unproxy_{key}", task_vars["hostvars"]
        given = variables.read(self, [name], task_vars)[name]
        if self._task.delegate_to not in hostvars:
            return given
        own, api_host = hostvars[task_vars["inventory_hostname"]], hostvars[self._task.delegate_to]
        ours, theirs = own.get(name), api_host.get(name)
        defaults = ("", f"{own.get('kube_config_dir')}/admin.conf")
        return theirs if theirs and given in (ours, *defaults) else given
