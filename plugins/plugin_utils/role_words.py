# SPDX-License-Identifier: Apache-2.0
"""A node module's message names its own options. Whoever runs a role has variables instead."""

from __future__ import annotations

import re

_OPTIONS = "exclude_cidrs|keep_connections|service_cidrs|shared_cidrs|wait_timeout"
# Not as a part of another name, or of a path.
_BARE = re.compile(rf"(?<![\w/.-])({_OPTIONS})(?![\w/-]|\.\w)")
PHRASES = {
    "`conntrack: ": "`unproxy_conntrack: ",
    "netfilter_purge with `saved_rules: ": "`unproxy_saved_rules: ",
    "leave `kubelet` off": "set `unproxy_reset_kubelet: false`",
    "With `force: true` the purge": "With the modules' `force: true`, which no role has, the purge",
}


def of(message: str) -> str:
    for of_module, of_role in PHRASES.items():
        message = message.replace(of_module, of_role)
    return _BARE.sub(r"unproxy_\1", message)
