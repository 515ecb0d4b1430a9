"""Which parameter names a forward pattern takes."""

import re

import pytest

from despina.core.requests import RequestParameters
from despina.engine.inference.forwarding import ForwardedNames
from despina.flags.serve import parse_or_exit


@pytest.mark.parametrize(
    ("pattern", "dropped", "kept"),
    [
        ("x-.*", ["x-a", "X-A", "max-tokens", "q" * 200 + "x-a"], ["max_tokens", "x_offset"]),
        ("^tenant$", ["tenant", "Tenant"], ["tenants", "a-tenant"]),
        (".*", ["x-user-id", "Tenant-Id"], ["temperature", "max_tokens"]),
        ("^(?!x-own)", ["x-user-id"], ["x-own-id", "temperature"]),
    ],
)
def test_which_names_go(pattern, dropped, kept):
    names = ForwardedNames()
    names.add(re.compile(pattern, re.IGNORECASE))
    assert [*names.merge(RequestParameters(dict.fromkeys(dropped + kept, 1)), None).for_model] == kept


def test_no_spelling_of_a_header_that_came_is_left_to_the_client():
    names = ForwardedNames()
    names.add(re.compile(".*"))
    own = RequestParameters({"Authorization": "eve", "AUTHORIZATION": "eve", "top_k": 1})
    assert names.merge(own, {"authorization": "ann"}).for_model == {"top_k": 1, "authorization": "ann"}


def test_a_pattern_that_matches_every_name_gets_a_warning():
    (warning,) = parse_or_exit(["--model-repository=.", "--grpc-header-forward-pattern=.*"]).warnings
    assert "matches every name" in warning
