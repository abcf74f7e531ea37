# SPDX-License-Identifier: Apache-2.0
"""The last words of a run, which are printed once and as plain text."""

from __future__ import annotations

from ansible import constants

from . import role_words, run_state, screen
from .untrusted import Result, TextAction

SEE_ABOVE = "The lines above say why."


class ClosingAction(TextAction):
    _requires_connection = False

    def succeed(self, lines: list[str]) -> Result:
        lines = list(map(role_words.of, lines))
        screen.show(lines)
        return {"changed": False, "msg": lines}

    def fail(self, lines: list[str]) -> Result:
        lines = list(map(role_words.of, lines))
        screen.show(lines, constants.COLOR_ERROR)
        return self._failure(lines)

    def refuse(self, line: str) -> Result:
        """For a task that every host runs. The first of those that share the line prints it."""
        if run_state.is_first(f"refusal {line}"):
            screen.show([line], constants.COLOR_ERROR)
        return self._failure([line])

    def _failure(self, lines: list[str]) -> Result:
        """Ansible prints a failed task's message up to twice, so that only points to the lines."""
        # From ansible-core 2.19 it would also quote this task's source, which is not at fault.
        self._task._ds = None
        return {"failed": True, "changed": False, "msg": lines if screen.is_parsed() else SEE_ABOVE}
