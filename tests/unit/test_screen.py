"""What the operator is shown."""

import pytest
from ansible import constants

from lab.tools import ROOT
from plugins.plugin_utils import notices, role_words, screen


def test_a_nodes_words_cannot_steer_the_terminal(capsys):
    screen.show(["nœud: \x1b[2Jgone\rok", "next"])
    assert capsys.readouterr().out == "nœud: \\x1b[2Jgone\\rok\nnext\n"


@pytest.mark.parametrize("callback", ["json", "ansible.posix.jsonl"])
def test_output_that_a_program_parses_stays_clean(capsys, monkeypatch, callback):
    monkeypatch.setattr(constants, "DEFAULT_STDOUT_CALLBACK", callback)
    screen.show(["a line"])
    assert capsys.readouterr() == ("", "a line\n")


def test_a_warning_is_shown_once_with_all_the_hosts_that_it_is_new_for(
    capsys, monkeypatch, tmp_path
):
    monkeypatch.setattr(constants, "DEFAULT_LOCAL_TMP", str(tmp_path))
    notices.show_new({"b": ["slow"], "a": ["slow", "slow"]}, ["old"])
    notices.show_new({"a": ["slow"], "c": ["slow"]}, ["old"])
    lines = ["[WARNING]: old", "[WARNING]: a, b: slow", "[WARNING]: c: slow"]
    assert capsys.readouterr().out.splitlines() == lines


def test_a_modules_option_is_named_as_the_roles_variable():
    said = "keep_connections is off (after wait_timeout, 3 s), so set `conntrack: none`"
    assert role_words.of(said) == (
        "unproxy_keep_connections is off (after unproxy_wait_timeout, 3 s), "
        "so set `unproxy_conntrack: none`"
    )
    for same in ("unproxy_exclude_cidrs", "[saved_rules] x", "/a/wait_timeout", "wait_timeout.yml"):
        assert role_words.of(same) == same


@pytest.mark.parametrize("phrase", role_words.PHRASES)
def test_each_phrase_that_a_role_rewords_is_a_modules(phrase):
    assert any(phrase in file.read_text() for file in (ROOT / "src/node").rglob("*.rs"))
