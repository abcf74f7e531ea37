"""What `ansible-doc -t role` has of each role."""

import pytest

from scripts import role_docs


@pytest.mark.parametrize("role", role_docs.TAKES)
def test_the_shared_variables_are_up_to_date(role):
    assert role_docs.spec_file(role).read_text() == role_docs.wanted(role), "run `make role-docs`"
