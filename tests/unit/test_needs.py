"""What `make lint`, `make dist` and `make test-unit` say on a machine that is not Debian."""

import shutil
import subprocess

import pytest

from lab.tools import ROOT
from scripts import licences


@pytest.fixture
def setup(tmp_path):
    """Runs a step with only these programs on the PATH, each a stand-in that succeeds."""

    def run(step, *programs):
        (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
        for program in programs:
            (tmp_path / program).write_text("#!/bin/sh\n")
            (tmp_path / program).chmod(0o755)
        command = [shutil.which("bash"), ROOT / "scripts/setup", step]
        env = {"PATH": str(tmp_path), "UNPROXY_TOOLS": str(tmp_path / "tools")}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        named = [line.strip().partition(". On Debian")[0] for line in done.stderr.splitlines()[1:]]
        return done.returncode, named

    return run


@pytest.mark.parametrize(
    ("step", "present", "missing"),
    [
        ("base", ["python3"], ["cargo", "cc", "make"]),
        ("base", ["cargo", "cc", "make", "python3"], []),
        ("linters", ["git"], ["rustfmt", "clippy", "c++", "shellcheck"]),
        ("linters", ["cargo", "c++", "git", "shellcheck"], []),
        (
            "cross",
            ["cc"],
            [
                "glibc's static library",
                "aarch64-linux-gnu-gcc",
                "glibc's static library for aarch64",
            ],
        ),
    ],
)
def test_all_that_is_missing_is_named_at_once(setup, step, present, missing):
    assert setup(step, *present) == (int(bool(missing)), missing)


def test_the_linters_need_no_server_and_no_guest():
    command = ["make", "--dry-run", "lint", "lint-rust", "lint-scripts"]
    plan = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    steps = {line.split()[1] for line in plan if line.startswith("scripts/setup")}
    assert steps == {"base", "linters", "python"}


def test_glibcs_licence_can_be_anywhere_but_not_missing(monkeypatch, tmp_path):
    (tmp_path / "LICENSES").write_text("Other notices")
    monkeypatch.setenv("UNPROXY_GLIBC_NOTICES", f"{tmp_path}/COPYING.LIB:{tmp_path}/LICENSES")
    with pytest.raises(SystemExit, match="Set UNPROXY_GLIBC_NOTICES"):
        licences.glibc_notices()
    (tmp_path / "COPYING.LIB").write_text("GNU LESSER GENERAL PUBLIC LICENSE")
    assert licences.glibc_notices() == ["GNU LESSER GENERAL PUBLIC LICENSE", "Other notices"]
