"""A Lease is taken over only from a run that has certainly ended."""

import os
import re
import subprocess

import pytest

from plugins.plugin_utils import identity


@pytest.fixture
def ended():
    with subprocess.Popen(["true"]) as process:
        return process.pid


def holder(pid):
    return re.sub(r"pid \d+", f"pid {pid}", identity.own())


def test_a_run_here_is_dead_once_its_process_has_ended(ended):
    assert identity.is_dead(holder(ended))
    assert not identity.is_dead(holder(os.getpid()))
    assert not identity.is_dead(holder(1))


def test_a_run_elsewhere_is_never_taken_for_dead(ended):
    elsewhere = re.sub(r"\(\w+\)$", "(0123456789ab)", holder(ended))
    for name in (elsewhere, holder(10**30), f"pid {ended}", "a cancelled job", ""):
        assert not identity.is_dead(name)


def test_awx_names_the_user(monkeypatch):
    monkeypatch.setenv("LOGNAME", "runner")
    assert identity.user({}) == "runner"
    assert identity.user({"awx_user_name": "operator"}) == "operator"
