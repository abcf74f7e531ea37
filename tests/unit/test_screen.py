"""What the operator is shown."""

import pytest
from ansible import constants

from plugins.plugin_utils import screen


def test_a_nodes_words_cannot_steer_the_terminal(capsys):
    screen.show(["nœud: \x1b[2Jgone\rok", "next"])
    assert capsys.readouterr().out == "nœud: \\x1b[2Jgone\\rok\nnext\n"


@pytest.mark.parametrize("callback", ["json", "ansible.posix.jsonl"])
def test_output_that_a_program_parses_stays_clean(capsys, monkeypatch, callback):
    monkeypatch.setattr(constants, "DEFAULT_STDOUT_CALLBACK", callback)
    screen.show(["a line"])
    assert capsys.readouterr() == ("", "a line\n")
