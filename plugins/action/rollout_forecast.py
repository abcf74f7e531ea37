# SPDX-License-Identifier: Apache-2.0
"""Private: in check mode, what a host's check found. It counts only once nothing is refused."""

from __future__ import annotations

from typing import Any

from ..plugin_utils import run_state
from ..plugin_utils.untrusted import Result, TextAction


class ActionModule(TextAction):
    _requires_connection = False

    def act(self, task_vars: dict[str, Any]) -> Result:
        entry = run_state.host(task_vars["inventory_hostname"])
        return {"changed": False} | dict(entry.get("forecast", {}))
