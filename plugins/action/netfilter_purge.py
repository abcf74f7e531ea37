# SPDX-License-Identifier: Apache-2.0
from __future__ import annotations

from ..plugin_utils.node_action import NodeAction


class ActionModule(NodeAction):
    MODULE = "netfilter_purge"
