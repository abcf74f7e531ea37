"""What an operator does around a playbook on the lab cluster: task files, reports, Ctrl-C."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lab import tools
from lab.api import Object, eventually
from lab.cluster import Cluster

AUDIT = "unproxy.kube.audit"
REMOVE, RESTORE, SWITCH = (f"unproxy.kube.{name}" for name in ("remove", "restore", "switch_mode"))
WAITING = "/run/waiting"


def yaml_file(cluster: Cluster, *items: Object) -> str:
    """Of tasks, or of plays."""
    path = cluster.lab.folder / f"{secrets.token_hex(4)}.yml"
    path.write_text(json.dumps(items))
    return str(path)


def with_host_vars(inventory: Path, /, **by_host: Object) -> Path:
    whole = json.loads(inventory.read_text())
    for group in whole["all"]["children"].values():
        for name, variables in group["hosts"].items():
            variables.update(by_host.get(name, {}))
    inventory.write_text(json.dumps(whole))
    return inventory


def kubectl(words: str) -> Object:
    """A task."""
    program = f"{tools.kubernetes('kubectl')} --kubeconfig /etc/kubernetes/admin.conf"
    return {"raw": f"{program} --cache-dir /run/kubectl {words}", "delegate_to": "node1"}


def command(cluster: Cluster, playbook: str, **variables: Any) -> list[str | Path]:
    """With an inventory of its own, so that other runs may follow while it waits."""
    inventory = cluster.inventory(**variables).rename(cluster.lab.folder / "waiting.json")
    return [tools.ansible(), f"--inventory={inventory}", playbook]


@contextlib.contextmanager
def killed_when(
    cluster: Cluster, playbook: str, is_due: Callable[[], object], **variables: Any
) -> Iterator[None]:
    """The body runs once `is_due` says so. SIGKILL follows."""
    words, env = command(cluster, playbook, **variables), tools.ansible_environment()
    log = cluster.lab.folder / "killed.log"
    # SSH may have left this process's own output non-blocking, which Ansible refuses.
    with (
        open(log, "wb") as out,
        subprocess.Popen(
            words, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out, start_new_session=True
        ) as run,
    ):
        try:
            eventually("it is due", lambda: run.poll() is not None or is_due())
            assert run.returncode is None, log.read_text()
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


@contextlib.contextmanager
def killed_after_a_batch(cluster: Cluster, playbook: str, **variables: Any) -> Iterator[None]:
    """The body runs while the first batch is changed and not yet recorded. SIGKILL follows."""
    waits = {
        "raw": f"touch {WAITING}; timeout 600 sh -c 'while [ -e {WAITING} ]; do sleep .1; done'"
    }
    hook, witness = yaml_file(cluster, waits | {"delegate_to": "control"}), cluster.control.host
    is_waiting = partial(witness.sh, f"ls {WAITING} 2>/dev/null || true")
    try:
        with killed_when(cluster, playbook, is_waiting, unproxy_after_batch=hook, **variables):
            yield
    finally:
        witness.run("rm", "-f", WAITING)
