# SPDX-License-Identifier: Apache-2.0
"""A rollout sends each binary to a host once, and keeps it there until the run ends."""

from __future__ import annotations

import contextlib
import hashlib
import json
import secrets
import shlex
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from ansible import constants

from . import run_state
from .action import CANNOT_EXECUTE, BinaryAction
from .untrusted import Result

# Only root can write in /run, and a reboot clears what a killed run left.
FOLDER = "/run/unproxy-bin"
KEEP = 'umask 077 && mkdir -p "${1%/*}" && cat "$2" >"$1"'
# These two get the kept binary, the task's folder and the module's name.
RECEIVE = f'mkdir -m 700 "$2" && cat >"$2/args" || {{ cat >/dev/null; exit {CANNOT_EXECUTE}; }}'
# /run is often noexec, so the binary runs from the task's folder.
RUN = (
    """trap 'rm -rf "$2"' EXIT; """
    'cat "$1" >"$2/$3" && [ "$(sha256sum <"$2/$3")" = "${1##*/}  -" ] && chmod 700 "$2/$3" '
    f'|| exit {CANNOT_EXECUTE}; "$2/$3" "$2/args"'
)


class KeptBinaryAction(BinaryAction):
    _supports_async = False

    def execute(self, task_vars: dict[str, Any], arguments: dict[str, Any]) -> Result:
        kept = run_state.read(self._record) if run_state.cursor().keeps_binaries else None
        if kept and not constants.DEFAULT_KEEP_REMOTE_FILES:
            given = dict(arguments)
            self._update_module_args(self._public_name, given, task_vars)
            try:
                if result := self._run_kept(json.dumps(given, default=str), **kept):
                    self._show_trace(result.pop("trace", []), task_vars)
                    return result
            finally:
                self._remove_tmp_path(self._connection._shell.tmpdir)
        return super().execute(task_vars, arguments)

    def connect_only_once(self) -> None:
        """Kubespray's ansible.cfg has ssh try a host that refuses 100 times, a second apart."""
        connection = self._connection
        if connection.has_option("ssh_args") and connection.has_option("reconnection_retries"):
            connection.set_option("reconnection_retries", 0)
            # The first value of an option is the one that ssh takes.
            others = connection.get_option("ssh_args") or ""
            connection.set_option("ssh_args", f"-o ConnectionAttempts=1 {others}")

    def _architecture(self) -> str:
        return _once(f"architecture {self._task.delegate_to}", super()._architecture)

    @property
    def _record(self) -> str:
        return f"kept {self.MODULE} {self._task.delegate_to}"

    def _transfer_file(self, local_path: str, remote_path: str) -> Any:
        super()._transfer_file(local_path, remote_path)
        binary = Path(local_path)
        # Only root can keep a copy, or remove it at the end.
        keeps = self._task.become and run_state.cursor().keeps_binaries
        if keeps and binary.name.startswith(f"{self.MODULE}_"):
            digest = _once(f"digest {binary}", lambda: _digest(binary))
            copy, remote_tmp = f"{FOLDER}/{digest}", str(PurePosixPath(remote_path).parents[1])
            run_state.note_binaries(self._task.delegate_to)
            if not self._low_level_execute_command(_shell(KEEP, copy, remote_path))["rc"]:
                run_state.write(self._record, {"copy": copy, "remote_tmp": remote_tmp})
        return remote_path

    def _run_kept(self, arguments: str, copy: str, remote_tmp: str) -> Result | None:
        """With pipelining it takes one command, and core takes seven. None if it did not start."""
        if self._is_pipelining_enabled("new"):
            folder = f"{remote_tmp}/unproxy-{secrets.token_hex(8)}"
            script, piped = f"{RECEIVE}; {RUN}", arguments.encode()
        else:
            folder, script, piped = self._make_tmp_path(), RUN, None
            self._transfer_data(self._connection._shell.join_path(folder, "args"), arguments)
        command = (
            f"{self._compute_environment_string()} {_shell(script, copy, folder, self.MODULE)}"
        )
        reply = self._low_level_execute_command(command.strip(), in_data=piped)
        # A login script may print lines of its own.
        for line in reversed(reply["stdout"].split("\n")):
            with contextlib.suppress(ValueError):
                if isinstance(result := json.loads(line), dict) and result:
                    self._connection._shell.tmpdir = None
                    return result
        if reply["rc"] == CANNOT_EXECUTE:
            return None
        said = {"module_stdout": reply["stdout"], "module_stderr": reply["stderr"]}
        return {"failed": True, "msg": f"the module gave no result (status {reply['rc']})."} | said


def _shell(script: str, *arguments: str) -> str:
    return shlex.join(["sh", "-c", script, "sh", *arguments])


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _once(key: str, find: Callable[[], str]) -> str:
    """Each task has a process of its own, so only a file can remember."""
    if not (found := run_state.read(key)):
        run_state.write(key, found := find())
    return str(found)
