"""Builds a decoder as an OpenVINO graph with paged attention, which takes the tokens of many sequences in one pass.

The graph is first written as exporters write one, with a state for each layer's keys and values, and OpenVINO's own
transformation then pages it. The paged operation itself gains inputs with most releases.
"""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino._offline_transformations import paged_attention_transformation

from despina.backend import BackendError
from despina.core.errors import quote
from despina.runtime.backends.llm.openvino.decoder import Decoder, Matrix, stack

Node = Any

_WINDOW_INPUT = 10  # of a PagedAttentionExtension
_TO_END = np.iinfo(np.int64).max


def build_graph(decoder: Decoder) -> Any:
    """Returns the model. It gives logits only for the tokens whose indices are in its input `lasts`."""
    model = _GraphBuilder(decoder).build()
    paged_attention_transformation(model)
    paged = [each for each in model.get_ordered_ops() if each.get_type_name() == "PagedAttentionExtension"]
    for attention, window in zip(paged, decoder.windows, strict=True):
        attention.input(_WINDOW_INPUT).replace_source_output(ops.constant(np.int32(window)).output(0))
    return model


def _missing_tensor(name: str) -> BackendError:
    return BackendError(f"the model lacks the tensor {quote(name)}; download all of its files again")


def _floats(value: Any, rank: int = 3) -> Node:
    return ops.constant(np.array(value, np.float32, ndmin=rank))


def _weights(matrix: Matrix) -> Node:
    """Returns a matrix in FP32, in the form that OpenVINO recognizes, and computes with while it stays quantized."""
    if matrix.scale is None:
        return ops.convert(ops.constant(matrix.values), np.float32)
    rows, groups, size = matrix.values.shape
    size, leading = size * 8 // matrix.bits, [rows, groups] if groups > 1 else [rows]
    kind = ov.Type.u4 if matrix.bits == 4 else ov.Type(matrix.values.dtype)
    tensor = ov.Tensor(matrix.values, ov.Shape([*leading, size]), kind)
    centered = ops.convert(ov.op.Constant(tensor, shared_memory=False), np.float32)
    if matrix.zero is not None:
        zero = matrix.zero.reshape(*leading, 1)
        zero = np.array(zero.flat[0]) if (zero == zero.flat[0]).all() else zero
        centered = ops.subtract(centered, ops.convert(ops.constant(zero), np.float32))
    scaled = ops.multiply(centered, ops.constant(matrix.scale.reshape(*leading, 1)))
    return ops.reshape(scaled, [rows, groups * size], False) if groups > 1 else scaled


class _GraphBuilder:
    """Writes the layers in the forms that OpenVINO fuses. Once paged, tokens lie along the first axis."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        ranks = {"input_ids": 2, "position_ids": 2, "attention_mask": 2, "beam_idx": 1, "lasts": 1}
        self._inputs = {name: ops.parameter([-1] * rank, np.int64, name=name) for name, rank in ranks.items()}
        self._states: list[Node] = []
        positions = ops.convert(ops.unsqueeze(self._inputs["position_ids"], [1, 3]), np.float32)
        angles = ops.multiply(positions, _floats(np.tile(decoder.frequencies, 2), 4))
        scale = _floats(decoder.rotary_scale, 4)
        self._cos, self._sin = ops.multiply(ops.cos(angles), scale), ops.multiply(ops.sin(angles), scale)

    def build(self) -> Any:
        layers, embedding = len(self._decoder.windows), _weights(self._matrix("token_embd"))
        rows = ops.gather(embedding, self._inputs["input_ids"], 0)
        for number in range(layers):
            name = f"blk.{number}"
            attended = self._attention(self._norm(rows, f"{name}.attn_norm"), name)
            if number == layers - 1:  # of the other tokens, only the keys and values were needed
                rows, attended = (ops.gather(each, self._inputs["lasts"], 0) for each in (rows, attended))
            rows = ops.add(rows, *self._linears(attended, f"{name}.attn_output"))
            gate, up = self._linears(self._norm(rows, f"{name}.ffn_norm"), f"{name}.ffn_gate", f"{name}.ffn_up")
            rows = ops.add(rows, *self._linears(ops.multiply(ops.swish(gate), up), f"{name}.ffn_down"))
        output = self._decoder.matrix("output.weight")
        logits = ops.matmul(self._norm(rows, "output_norm"), _weights(output) if output else embedding, False, True)
        return ov.Model([ops.result(logits)], self._states, [*self._inputs.values()])

    def _matrix(self, name: str) -> Matrix:
        if not (found := self._decoder.matrix(f"{name}.weight")):
            raise _missing_tensor(name)
        return found

    def _linears(self, rows: Node, *names: str) -> list[Node]:
        """Applies several linear layers to `rows`, in one matrix product if their weights have one layout."""
        parts = [self._matrix(name) for name in names]
        if len(parts) > 1 and len({each.layout for each in parts}) == 1:
            product = ops.matmul(rows, _weights(stack(parts)), False, True)
            products = ops.variadic_split(product, -1, [len(each.values) for each in parts]).outputs()
        else:
            products = [ops.matmul(rows, _weights(each), False, True) for each in parts]
        biases = (self._decoder.vector(f"{name}.bias") for name in names)
        return [
            each if bias is None else ops.add(each, _floats(bias)) for each, bias in zip(products, biases, strict=True)
        ]

    def _norm(self, rows: Node, name: str, rank: int = 3) -> Node:
        """Applies the RMS normalization `name`. Those of heads, which have a rank of 4, are optional."""
        if (weight := self._decoder.vector(f"{name}.weight")) is None:
            if rank == 4:
                return rows
            raise _missing_tensor(name)
        mean = ops.reduce_mean(ops.power(rows, _floats(2, rank)), [-1], True)
        inverse = ops.divide(_floats(1, rank), ops.sqrt(ops.add(mean, _floats(self._decoder.epsilon, rank))))
        return ops.multiply(_floats(weight, rank), ops.multiply(rows, inverse))

    def _attention(self, rows: Node, name: str) -> Node:
        decoder, names = self._decoder, [f"{name}.attn_{each}" for each in "qkv"]
        counts = decoder.heads, decoder.key_heads, decoder.key_heads
        heads = []
        for each, count, projected in zip(names, counts, self._linears(rows, *names), strict=True):
            split = ops.reshape(projected, [0, 0, count, decoder.head_size], True)
            heads.append(ops.transpose(self._norm(split, f"{each}_norm", rank=4), [0, 2, 1, 3]))
        keys, values = self._with_past(self._rotate(heads[1]), names[1]), self._with_past(heads[2], names[2])
        mask = ops.convert(ops.unsqueeze(self._inputs["attention_mask"], [1, 2]), np.float32)  # paging replaces it
        attended = ops.scaled_dot_product_attention(self._rotate(heads[0]), keys, values, mask)
        return ops.reshape(ops.transpose(attended, [0, 2, 1, 3]), [0, 0, decoder.heads * decoder.head_size], True)

    def _rotate(self, heads: Node) -> Node:
        half = self._decoder.head_size // 2
        first, second = ops.slice(heads, [0], [half], [1], [3]), ops.slice(heads, [half], [_TO_END], [1], [3])
        turned = ops.concat([ops.multiply(second, _floats(-1, 4)), first], -1)
        return ops.add(ops.multiply(heads, self._cos), ops.multiply(turned, self._sin))

    def _with_past(self, new: Node, name: str) -> Node:
        """Appends keys or values to their state, and returns all of them, repeated for the query heads."""
        decoder, info = self._decoder, ov.op.util.VariableInfo()
        info.variable_id, info.data_type = name, ov.Type.f32
        info.data_shape = ov.PartialShape([-1, decoder.key_heads, -1, decoder.head_size])
        variable = ov.op.util.Variable(info)
        batch = ops.gather(ops.shape_of(self._inputs["input_ids"]), [0], 0)
        shape = ops.concat([batch, ops.constant(np.array([decoder.key_heads, 0, decoder.head_size]))], 0)
        past = ops.gather(ops.read_value(ops.broadcast(_floats(0, 0), shape), variable), self._inputs["beam_idx"], 0)
        whole = ops.concat([past, new], 2)
        self._states.append(ops.assign(whole, variable))
        copies = [1, 1, decoder.heads // decoder.key_heads, 1, 1]
        repeated = ops.broadcast(ops.unsqueeze(whole, 2), copies, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(repeated, [0, decoder.heads, -1, decoder.head_size], True)
