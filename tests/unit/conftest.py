import pytest
from ansible import constants


@pytest.fixture(autouse=True)
def _new_run(monkeypatch, tmp_path_factory):
    """Ansible makes this folder for each run, and a rollout keeps its state there."""
    monkeypatch.setattr(constants, "DEFAULT_LOCAL_TMP", str(tmp_path_factory.mktemp("run")))
