# SPDX-License-Identifier: Apache-2.0
from __future__ import annotations

from typing import Any

from ansible.plugins.lookup import LookupBase

from ..plugin_utils import bastion, inventory

DOCUMENTATION = """
name: inventory_additions
short_description: What Kubespray adds to an inventory at run time
description: [Private. Only the playbooks of this collection use it.]
author: The unproxy.kube contributors
options:
  _terms:
    description: What to tell.
    required: true
"""


class LookupModule(LookupBase):
    def run(self, terms: list[str], variables: Any = None, **_: Any) -> list[Any]:
        match terms:
            case ["nodes"]:
                return inventory.fleet(variables)
            case ["groups"]:
                missing = inventory.missing_groups(variables)
                return [{"name": host, "groups": groups} for host, groups in missing.items()]
            case ["bastion"]:
                routes = bastion.ssh_arguments(variables)
                return [{"name": host, "arguments": words} for host, words in routes.items()]
        raise ValueError(terms)
