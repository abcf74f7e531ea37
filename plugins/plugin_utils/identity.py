# SPDX-License-Identifier: Apache-2.0
"""Who holds the cluster's Lease, so that a run which was killed here need not be waited for."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import socket
from pathlib import Path


def own() -> str:
    """An action runs in a child of ansible-playbook."""
    return f"ansible-playbook on {socket.gethostname()}, pid {os.getppid()} ({_pid_space()})"


def is_dead(holder: str) -> bool:
    found = re.fullmatch(rf".*, pid (\d+) \({_pid_space()}\)", holder)
    try:
        if found:
            os.kill(int(found[1]), 0)
    except ProcessLookupError:
        return True
    except (OSError, OverflowError):
        pass
    return False


def _pid_space() -> str:
    """The same wherever a process id means the same. Containers may share a host name."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text()]
        facts += [os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(" ".join(facts).encode()).hexdigest()[:12]
