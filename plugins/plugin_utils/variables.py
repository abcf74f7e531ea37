# SPDX-License-Identifier: Apache-2.0
"""The roles' variables, as their argument specs list them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ansible.module_utils.common.yaml import yaml_load
from ansible.plugins.action import ActionBase

SET_BY_US = ("unproxy_audit_result", "unproxy_batch_outcome")


def _defaults(role: Path) -> dict[str, Any]:
    entries = yaml_load((role / "meta/argument_specs.yml").read_text())["argument_specs"].values()
    options = (option for entry in entries for option in entry.get("options", {}).items())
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


def misspelt(names: Iterable[str]) -> list[str]:
    """A line for each name that looks like one of ours, and is not."""
    return [
        f"unproxy.kube has no variable {name} "
        f"(the nearest is {difflib.get_close_matches(name, PLAIN_DEFAULTS, cutoff=0)[0]})"
        for name in names
        if name.startswith("unproxy_") and name not in (*PLAIN_DEFAULTS, *SET_BY_US)
    ]
