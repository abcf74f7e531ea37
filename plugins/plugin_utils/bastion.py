# SPDX-License-Identifier: Apache-2.0
"""Kubespray reaches every host through the one named `bastion`, by a default of its own roles."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from ansible import constants
from ansible.plugins.loader import connection_loader

NAME = "bastion"
# As Kubespray, whose users have never had to accept this key. A node's own key is still checked.
ANY_HOST_KEY = ("-o", "UserKnownHostsFile=/dev/null", "-o", "StrictHostKeyChecking=no")


def ssh_arguments(variables: Mapping[str, Any]) -> dict[str, str]:
    """`ansible_ssh_common_args` for each host that has none."""
    hosts, hostvars = variables["groups"]["all"], variables["hostvars"]
    if NAME not in hosts:
        return {}
    connection_loader.get("ssh", class_only=True)  # Makes its options known.
    # The variable would hide what ansible.cfg or the command line gave.
    configured = _option("ssh_common_args", {}) or ""
    return {
        host: f"{configured} -o {shlex.quote(_proxy(hostvars[NAME], hostvars[host]))}".strip()
        for host in hosts
        if host != NAME and "ansible_ssh_common_args" not in hostvars[host]
    }


def _proxy(bastion: Mapping[str, Any], node: Mapping[str, Any]) -> str:
    words = [*ANY_HOST_KEY]
    for flag, name in (("-p", "port"), ("-l", "user")):
        if value := bastion.get(f"ansible_{name}") or bastion.get(f"ansible_ssh_{name}"):
            words += [flag, str(value)]
    for key in dict.fromkeys(_option("private_key_file", it) for it in (bastion, node)):
        words += ["-i", str(key)] if key else []
    address = str(_option("host", bastion))
    escaped = shlex.join([*words, "--", address]).replace("%", "%%")
    return f"ProxyCommand=ssh -W '[%h]:%p' {escaped}"


def _option(name: str, variables: Mapping[str, Any]) -> Any:
    return constants.config.get_config_value(
        name, plugin_type="connection", plugin_name="ssh", variables=variables
    )
