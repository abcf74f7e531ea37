# SPDX-License-Identifier: Apache-2.0
"""Private: the table that closes a reset."""

from __future__ import annotations

from collections.abc import Callable

from ..plugin_utils import tables
from ..plugin_utils.untrusted import text_filter


class FilterModule:
    def filters(self) -> dict[str, Callable[..., object]]:
        return {"_purge_table": text_filter(tables.purges)}
