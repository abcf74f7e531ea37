# SPDX-License-Identifier: Apache-2.0
"""The roles' variables, as their argument specs list them."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ansible import context
from ansible.errors import AnsibleError
from ansible.module_utils.common.yaml import yaml_load
from ansible.parsing.dataloader import DataLoader
from ansible.plugins.action import ActionBase

SET_BY_US = ("unproxy_audit_result", "unproxy_batch_outcome", "unproxy_target_mode")


def _defaults(role: Path) -> dict[str, Any]:
    entries = yaml_load((role / "meta/argument_specs.yml").read_text())["argument_specs"]
    # Those are copies, for ansible-doc.
    entries.pop("shared", None)
    options = (option for entry in entries.values() for option in entry.get("options", {}).items())
    return {name: option.get("default") for name, option in options}


DEFAULTS = {role.name: _defaults(role) for role in (Path(__file__).parents[2] / "roles").iterdir()}
PLAIN_DEFAULTS = {name: default for role in DEFAULTS.values() for name, default in role.items()}


def role_of(operation: str) -> str:
    return {"switch": "switch_mode"}.get(operation, operation)


def defaults_of(operation: str) -> dict[str, Any]:
    return DEFAULTS["common"] | DEFAULTS["rollout"] | DEFAULTS.get(role_of(operation), {})


def read(action: ActionBase, names: Iterable[str], task_vars: dict[str, Any]) -> dict[str, Any]:
    """The values in force. A blank one, as `-e NAME=$UNSET` gives, means the role's default."""
    task, template = action._task, action._templar.template
    defaults = task._role.get_default_vars(dep_chain=task.get_dep_chain())
    values = {}
    for name in names:
        # Each by itself, since `omit` drops a key from its mapping.
        value = template({name: task_vars.get(name)}).get(name)
        is_unset = _is_blank(value) or value == task_vars.get("omit", ())
        values[name] = template(defaults.get(name, PLAIN_DEFAULTS[name])) if is_unset else value
    return values


def without_blanks(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not _is_blank(value)}


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def problems(action: ActionBase, task_vars: dict[str, Any]) -> list[str]:
    """The variables that the operator has set, and that would have no effect."""
    return [*misspelt(task_vars), *_unread(action._loader, task_vars)]


def _unread(loader: DataLoader, task_vars: dict[str, Any]) -> Iterator[str]:
    """For an imported playbook, Ansible does not read the variables beside the importing one."""
    host = task_vars["inventory_hostname"]
    owners = [("group_vars", it) for it in ("all", *task_vars["group_names"])]
    folders = {Path(it).absolute().parent for it in context.CLIARGS["args"] if Path(it).is_file()}
    for folder, (kind, owner) in itertools.product(folders, [*owners, ("host_vars", host)]):
        for file in loader.find_vars_files(str(folder / kind), owner):
            try:
                names = loader.load_from_file(file)
            except AnsibleError:
                continue
            for name in names if isinstance(names, dict) else ():
                if str(name).startswith("unproxy_") and name not in task_vars["hostvars"][host]:
                    yield f"Ansible does not read {name} from {file}, so set it in the inventory"


def misspelt(names: Iterable[str]) -> list[str]:
    """A line for each name that looks like one of ours, and is not."""
    return [
        f"unproxy.kube has no variable {name} "
        f"(the nearest is {difflib.get_close_matches(name, PLAIN_DEFAULTS, cutoff=0)[0]})"
        for name in names
        if name.startswith("unproxy_") and name not in (*PLAIN_DEFAULTS, *SET_BY_US)
    ]
