# SPDX-License-Identifier: Apache-2.0
"""Private: notes a host's role variables, with what only the controller can know of them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ansible.errors import AnsibleActionFail, AnsibleError, AnsiblePromptNoninteractive
from ansible.parsing.mod_args import ModuleArgsParser
from ansible.playbook.task import Task
from ansible.utils.display import Display

from ..plugin_utils import inventory, report_file, run_state, variables
from ..plugin_utils.closing import ClosingAction
from ..plugin_utils.untrusted import Result

TASK_FILES = ("before_batch", "after_batch", "always_after_batch", "apply_tasks", "revert_tasks")
FOR_THE_CONTROLLER = (*TASK_FILES, "report", "api_host", "kubeconfig", "context")
FOR_THE_PURGES = (
    "conntrack",
    "exclude_cidrs",
    "keep_connections",
    "saved_rules",
    "service_cidrs",
    "shared_cidrs",
)


class ActionModule(ClosingAction):
    def act(self, task_vars: dict[str, Any]) -> Result:
        strategy = str(self._task.get_play().strategy)
        if strategy.endswith(("free", "host_pinned")) and len(task_vars["ansible_play_batch"]) > 1:
            return self.refuse(
                f"This role needs the linear strategy, and this play's is {strategy}. "
                "Give it `strategy: linear` or `serial: 1`. Nothing was changed."
            )
        self._spare_a_rollout()
        name = task_vars["inventory_hostname"]
        given = variables.read(self, variables.defaults_of(self._task.args["operation"]), task_vars)
        short = {key.removeprefix("unproxy_"): it for key, it in given.items()}
        problems = [*variables.problems(self, task_vars), *report_file.problems(short["report"])]
        if (peer := short["probe_from"]) and peer not in task_vars["hostvars"]:
            problems.append(f"unproxy_probe_from: the inventory has no host {peer}")
        task_files: dict[str, list[str]] = {which: [] for which in TASK_FILES}
        for which, found in task_files.items():
            files = short[which] if isinstance(short[which], list) else [short[which]]
            for file in filter(None, files):
                try:
                    found.append(self._task_file(str(file), task_vars))
                except AnsibleError as error:
                    problems.append(f"unproxy_{which}: {error.message}")
        others = short.keys() - {*FOR_THE_CONTROLLER, *FOR_THE_PURGES}
        settings = {
            "variables": {f"unproxy_{key}": short[key] for key in others},
            "purge": {key: short[key] for key in (*FOR_THE_PURGES, "wait_timeout")},
            "kubespray": variables.without_blanks(self._task.args["kubespray"]),
            "task_files": task_files,
            "has_terminal": str(short["pause"]).strip().lower() == "confirm" and _has_terminal(),
            "problems": problems,
        }
        entry = {"name": name, "control_plane": name in inventory.control_plane(task_vars)}
        run_state.write_host(
            entry | {"settings": settings, "variables": given, "report": short["report"]}
        )
        return {"changed": False}

    def _spare_a_rollout(self) -> None:
        """A run has one state, and a rollout that lost it would end without its verdict."""
        operation = self._task.args["operation"]
        if operation in ("verify", "rehearse") and run_state.cursor().keeps_binaries:
            raise AnsibleActionFail(
                f"{operation} cannot run inside a rollout, which probes each batch by itself. "
                "Run it in a later play, once the rollout has finished."
            )

    def _task_file(self, name: str, task_vars: dict[str, Any]) -> str:
        """Ansible would look only in this collection's folders."""
        folders = [os.getcwd(), task_vars["playbook_dir"], task_vars.get("inventory_dir")]
        paths = [Path(folder, Path(name).expanduser()) for folder in folders if folder]
        path = next((path for path in paths if path.is_file()), None)
        if not path:
            raise AnsibleError(f"there is no file {name}")
        try:
            tasks = self._loader.load_from_file(str(path), cache="none")
        except AnsibleError:
            # Its message would quote the file, which may hold a password.
            raise AnsibleError(f"{path} is not valid YAML") from None
        if not isinstance(tasks, list):
            raise AnsibleError(f"{path} is not a list of tasks")
        for number, task in enumerate(tasks, 1):
            if not self._is_task(task):
                raise AnsibleError(f"item {number} of {path} is not a task that Ansible can load")
        if self._is_any_skipped(tasks, [], task_vars):
            raise AnsibleError(f"this run's --tags or --skip-tags would skip a task of {path}")
        return str(path)

    def _is_any_skipped(self, tasks: Any, inherited: list[str], task_vars: dict[str, Any]) -> bool:
        """Ansible would say nothing, and a health check that never ran would count as passed."""
        chosen = task_vars["ansible_run_tags"], task_vars["ansible_skip_tags"]
        for task in tasks or []:
            bare = {"meta": "noop", "tags": task.get("tags") or []}
            twin = Task.load(bare, block=self._task._parent, loader=self._loader)
            twin.tags = tags = [*inherited, *twin.tags]
            if "block" in task:
                parts = (task.get(key) for key in ("block", "rescue", "always"))
                if any(self._is_any_skipped(it, tags, task_vars) for it in parts):
                    return True
            elif "never" not in tags and not twin.evaluate_tags(*chosen, task_vars):
                return True
        return False

    def _is_task(self, task: object) -> bool:
        """After a change, a file that does not load would end the run with no rollback."""
        if not isinstance(task, dict):
            return False
        if "block" in task:
            parts = [task.get(key) or [] for key in ("block", "rescue", "always")]
            return all(isinstance(it, list) and all(map(self._is_task, it)) for it in parts)
        try:
            ModuleArgsParser(task, task.get("collections") or self._task.collections).parse()
        except AnsibleError:
            return False
        return True


def _has_terminal() -> bool:
    try:
        Display().prompt_until("", seconds=0)
    except AnsiblePromptNoninteractive:
        return False
    return True
