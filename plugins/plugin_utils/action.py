# SPDX-License-Identifier: Apache-2.0
"""Send a module's static binary to the host and run it. The host needs only a shell."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any

from ansible import constants
from ansible.errors import AnsibleActionFail, AnsibleConnectionFailure, AnsibleError

from . import binaries, screen
from .cargo import ARCHITECTURES
from .untrusted import Result, TextAction

CANNOT_EXECUTE = 126


class BinaryAction(TextAction):
    MODULE: str
    RETURNS: tuple[str, ...] = ()

    _supports_async = True

    def act(self, task_vars: dict[str, Any]) -> Result:
        return self.execute(task_vars, self._task.args)

    def attempt(self, task_vars: dict[str, Any], arguments: dict[str, Any]) -> Result:
        """As `execute`, with every error as a result."""
        try:
            result = self.execute(task_vars, arguments)
        except AnsibleError as error:
            kind = "unreachable" if isinstance(error, AnsibleConnectionFailure) else "failed"
            return {kind: True, "changed": False, "msg": str(error.message)}
        said = result.get("module_stderr") or result.get("module_stdout")
        msg = f"{result.get('msg', '')} {said or ''}".strip()
        kept = ("changed", "failed", "diff", "warnings", *self.RETURNS)
        return {key: result[key] for key in kept if key in result} | {"msg": msg}

    def execute(self, task_vars: dict[str, Any], arguments: dict[str, Any]) -> Result:
        wrap_async = self._task.async_val and not self._connection.has_native_async
        try:
            architecture = self._architecture()
            self._payload = self._offer_to_loader(architecture)
            result: Result = self._execute_module(
                self._public_name, dict(arguments), task_vars=task_vars, wrap_async=wrap_async
            )
            self._show_trace(result.pop("trace", []), task_vars)
            if explanation := self._explain_failure_to_start(result, architecture):
                # Core's own account is only that the output was not JSON.
                return {"failed": True, "changed": False, "msg": explanation}
            return result
        finally:
            # After a successful async start this is None: the wrapper owns the folder.
            self._remove_tmp_path(self._connection._shell.tmpdir)

    def _show_trace(self, lines: list[str], task_vars: dict[str, Any]) -> None:
        """A module gives one only from -vvv on."""
        host = self._task.delegate_to or task_vars["inventory_hostname"]
        if not self._task.no_log:
            screen.show(f"<{host}> unproxy {line}" for line in lines)

    @property
    def _public_name(self) -> str:
        return f"unproxy.kube.{self.MODULE}"

    def _configure_module(self, module_name: str, module_args: Any, task_vars: Any) -> Any:
        # The public name leads to the documentation. Core also comes here for its async wrapper.
        if module_name == self._public_name:
            module_name = self._payload
        return super()._configure_module(module_name, module_args, task_vars)

    def _architecture(self) -> str:
        """Asked each time: facts may be absent, stale, or another host's under delegation."""
        reply = self._low_level_execute_command('echo "platform=$(uname -sm)"', sudoable=False)
        found = re.search(r"platform=(\S+) (\S+)", reply["stdout"])
        if not found:
            said = (reply["stderr"] + reply["stdout"]).strip()
            raise AnsibleActionFail(
                f"cannot tell this host's architecture, since `uname -sm` gave no answer: {said}. "
                "The host needs a POSIX shell with uname on its PATH."
            )
        system, machine = found.groups()
        if system != "Linux" or machine not in ARCHITECTURES:
            raise AnsibleActionFail(
                f"this host is {system} on {machine}, and unproxy.kube has binaries only for Linux "
                f"on {' and '.join(ARCHITECTURES)}. Leave the host out with --limit, or for a "
                "cluster module, delegate the task to a host of such a kind."
            )
        return machine

    def _offer_to_loader(self, architecture: str) -> str:
        """Core runs only what its loader finds by name, so give the binary a folder to itself."""
        name = f"{self.MODULE}_{architecture}"
        folder = Path(constants.DEFAULT_LOCAL_TMP, f"unproxy-{name}")
        folder.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (folder / name).symlink_to(binaries.find(self.MODULE, architecture))
        self._shared_loader_obj.module_loader.add_directory(str(folder))
        return f"ansible.legacy.{name}"

    def _explain_failure_to_start(self, result: dict[str, Any], architecture: str) -> str | None:
        if result.get("rc") != CANNOT_EXECUTE:
            return None
        # Over SSH with a terminal, the shell's complaint arrives on standard output.
        said = f"{result.get('module_stdout', '')} {result.get('module_stderr', '')}"
        if re.search("exec format error|cannot execute binary", said, re.IGNORECASE):
            return (
                f"the host cannot run the {architecture} binary of {self.MODULE} (Exec format "
                "error), and nothing was changed. Reinstall the collection, and unset UNPROXY_BIN."
            )
        folder = Path(self._connection._shell.tmpdir).parent
        return (
            f"the host refuses to run programs in {folder}, and nothing was changed. Most likely "
            "that folder is mounted noexec: set ansible_remote_tmp to one that allows programs "
            "(with an unprivileged become_user, ansible_system_tmpdirs)."
        )
