"""What an ONNX graph shows about the rows of its outputs."""

import onnx
import onnxruntime
import pytest

from despina.runtime.backends.onnx.batch_rows import find_batch_rows
from despina.runtime.backends.onnx.nodes import read_graph
from tests.support.repositories import onnx_bytes

FIND = "T = NonZero(X) at = Transpose(T)"
COUNT = "top = ReduceMax <keepdims = 0> (X) n = Cast <to = 7> (top) end = Unsqueeze(n, zero)"
GRAPHS = {
    "plain": ("N", "N", "Y = Neg(X)", True),
    "unnamed": ("?", "?", "Y = Neg(X)", None),
    "transposed": ("N", "M", "Y = Transpose(X)", False),
    "similarity": ("N", "N", "T = Transpose(X) Y = MatMul(X, T)", False),
    "one_name_for_all": ("M", "M", "Y = Neg(X)", None),
    "later_axis_unknown": ("N", "N", "T = Transpose(X) S = MatMul(X, T) Y = Concat <axis = 1> (S, X)", None),
    "gathered": ("N", "N", f"{FIND} v = GatherND(X, at) Y = Unsqueeze(v, one)", False),
    "assigned_by_mask": ("N", "N", f"{FIND} v = GatherND(X, at) w = Neg(v) Y = ScatterND(X, at, w)", True),
    "found_in_a_shape": (
        "N",
        "N",
        "s = Shape(X) i = NonZero(s) f = Cast <to = 1> (i) g = ReduceSum(f) Y = Add(X, g)",
        True,
    ),
    "compressed": (
        "?",
        "?",
        "s = ReduceMax <keepdims = 0> (X, one) m = Cast <to = 9> (s) Y = Compress <axis = 0> (X, m)",
        False,
    ),
    "cut_by_a_value": ("N", "K", f"{COUNT} Y = Slice(X, zero, end, zero)", False),
    "trimmed_by_a_value": ("N", "N", f"{COUNT} Y = Slice(X, zero, end, one)", None),
    "in_a_branch": (
        "N",
        "N",
        """s = Size(X) c = Cast <to = 9> (s) Y = If(c) <
            then_branch = a () => (float[?, ?] u) { v = Unique(X) u = Unsqueeze(v, one) },
            else_branch = b () => (float[?, ?] u) { u = Neg(X) }>""",
        False,
    ),
    "in_a_function": ("N", "N", "Y = local.Distinct(X)", False),
    "beside_a_function": ("N", "N", "Z = local.Distinct(X) Y = Neg(X)", True),
}


@pytest.mark.parametrize("case", GRAPHS)
def test_what_an_onnx_graph_shows(tmp_path, case):
    rows, first, nodes, expected = GRAPHS[case]
    text = f"""<ir_version: 9, opset_import: ["" : 19, "local" : 1]>
    g (float[{rows}, M] X) => (float[{first}, ?] Y) <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{ {nodes} }}
    <domain: "local", opset_import: ["" : 19]> Distinct (a) => (b) {{ b = Unique <axis = 0> (a) }}"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(path)
    assert find_batch_rows(read_graph(path), session.get_inputs(), session.get_outputs(), ()) == {"Y": expected}


def test_a_file_that_is_cut_short_or_in_another_format_has_no_graph(tmp_path):
    whole = onnx_bytes("g (float[N, 3] X) => (int64[M, 2] Y) { T = NonZero(X) Y = Transpose(T) }")
    for content in (b"", b"\x14\0\0\0ORTM", whole[: len(whole) // 2]):
        (tmp_path / "file").write_bytes(content)
        assert read_graph(tmp_path / "file") is None
