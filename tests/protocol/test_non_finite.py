import pytest

from tests.support.models import python_model

CONFIG = """
input [
  { name: "S" data_type: TYPE_STRING dims: [-1] optional: true },
  { name: "I" data_type: TYPE_INT32 dims: [-1] optional: true }
]
output [{ name: "S_OUT" data_type: TYPE_STRING dims: [-1] }]
"""


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    python_model(repository, "echo", CONFIG)
    return serve_for_module(repository)


@pytest.mark.parametrize(("name", "datatype", "first"), [("S", "BYTES", "a"), ("I", "INT32", 1)])
@pytest.mark.parametrize(("value", "text"), [(float("nan"), "NaN"), (float("-inf"), "-Infinity")])
def test_a_bare_nan_or_infinity_is_refused_where_it_is_no_float(server, name, datatype, first, value, text):
    reply = server.infer("echo", (name, datatype, [2], [first, value]))
    assert reply.status == 400
    assert f"input '{name}'" in reply.error
    assert text in reply.error


def test_a_bare_nan_does_not_become_a_string_parameter(server):
    reply = server.infer("echo", ("S", "BYTES", [1], ["a"]), parameters={"p": float("nan")})
    assert (reply.status, "out of range" in reply.error) == (400, True)
