"""Ansible's way into the hosts of lab/hosts.py."""

import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

from ansible.errors import AnsibleConnectionFailure, AnsibleError
from ansible.plugins.connection import ConnectionBase

# Ansible loads this file by its path, outside any package.
sys.path.append(str(Path(__file__).resolve().parents[2]))
from lab.hosts import Lab, LabError

DOCUMENTATION = """
name: lab_host
short_description: Run tasks on a host of a test lab
description:
  - Runs commands and copies files inside a lab host's namespaces, and never in the machine's own.
author: The unproxy.kube contributors
extends_documentation_fragment: [connection_pipelining]
options:
  lab:
    description: The lab's name.
    required: true
    env: [{name: UNPROXY_LAB}]
    vars: [{name: lab_name}]
  host:
    description: The host's name in the lab.
    vars: [{name: inventory_hostname}, {name: ansible_host}, {name: lab_host}]
"""


class Connection(ConnectionBase):
    transport = "lab_host"
    has_pipelining = True

    def _connect(self) -> "Connection":
        self._connected = True
        return self

    def close(self) -> None:
        self._connected = False

    def exec_command(
        self, cmd: str, in_data: bytes | None = None, sudoable: bool = True
    ) -> tuple[int, bytes, bytes]:
        done = self._run("/bin/sh", "-c", cmd, input=in_data or b"")
        return done.returncode, done.stdout, done.stderr

    def put_file(self, in_path: str, out_path: str) -> None:
        self._copy("/bin/sh", "-c", 'cat >"$1"', "sh", out_path, input=Path(in_path).read_bytes())

    def fetch_file(self, in_path: str, out_path: str) -> None:
        Path(out_path).write_bytes(self._copy("cat", in_path))

    def _copy(self, *words: str, **options: Any) -> bytes:
        done = self._run(*words, **options)
        if done.returncode:
            raise AnsibleError(f"cannot copy {words[-1]}: {done.stderr.decode()}")
        return done.stdout

    def _run(self, *words: str, **options: Any) -> subprocess.CompletedProcess[bytes]:
        try:
            command = Lab(self.get_option("lab")).host(self.get_option("host")).command(*words)
        except LabError as error:
            raise AnsibleConnectionFailure(str(error)) from error
        before = _cpu_of_children()
        done = subprocess.run(command, capture_output=True, check=False, **options)
        if usage := os.environ.get("UNPROXY_LAB_USAGE"):
            # For bench/rollout.py: the host's CPU seconds, and the bytes that it was sent.
            with open(usage, "a") as log:
                print(_cpu_of_children() - before, len(options.get("input", b"")), file=log)
        return done


def _cpu_of_children() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
