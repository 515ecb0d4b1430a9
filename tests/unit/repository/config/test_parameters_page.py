"""docs/reference/parameters.md lists the parameters that the server reads."""

import re

from despina.core.parameters import SERVER_PARAMETERS
from tests.support.installing import CHECKOUT

PAGE = CHECKOUT / "docs/reference/parameters.md"


def test_the_table_of_server_parameters_has_a_row_for_each_and_no_other():
    section = PAGE.read_text().partition("\n## Server parameters\n")[2].partition("\n## ")[0]
    definitions = section.partition("| Parameter | Needs |")[0]  # that table repeats some names
    assert sorted(re.findall(r"^\| `(\w+)` \|", definitions, re.MULTILINE)) == sorted(SERVER_PARAMETERS)
