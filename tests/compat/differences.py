"""Every case that Despina answers differently on purpose, with its reason and both answers."""

from typing import NamedTuple


class Difference(NamedTuple):
    reason: str
    triton: object
    despina: object


class Answers:
    """Equals a successful inference whose first output has these fields."""

    def __init__(self, **fields):
        self._fields = fields

    def __eq__(self, reply):
        return isinstance(reply, dict) and self._fields.items() <= reply["outputs"][0].items()

    def __repr__(self):
        return f"Answers({self._fields})"


_TABLE = [
    (
        Difference("A client's mistake is a 4xx, not the server's failure", 500, 400),
        "malformed JSON/http",
        "no inputs member/http",
        "no shape/http",
        "id as a number/http",
        "string for a number/http",
        "null for a number/http",
        "number for a string/http",
        "number for a boolean/http",
        "fraction for an integer/http",
        "negative for unsigned/http",
        "too few elements/json",
        "too many elements/json",
        "negative dimension/json",
        "negative dimension/binary",
        "negative classes/json",
        "negative classes/binary",
        "priority as a string/json",
        "priority as a string/binary",
    ),
    (
        Difference("Triton only counts inputs, so an optional one hides a missing one", Answers(name="Y_OUT"), 400),
        "missing input/json",
        "missing input/binary",
    ),
    (
        Difference("As over HTTP, a required input is required", Answers(name="Y_OUT"), "INVALID_ARGUMENT"),
        "missing input/typed",
        "missing input/raw",
    ),
    (
        Difference("Triton wraps 300 to fit INT8, which changes the input", Answers(data=[44]), 400),
        "integer out of range/http",
    ),
    (
        Difference("Triton takes a body that it cannot read for an empty tensor", Answers(shape=[0]), 400),
        "empty body/http",
        "broken gzip/http",
    ),
    (
        Difference("Triton drops data that belongs to no input", Answers(name="X_OUT"), "INVALID_ARGUMENT"),
        "surplus raw contents/grpc",
    ),
    (
        Difference("Newer releases of Triton say 404 too", 400, 404),
        "ready of unknown model/http",
    ),
    (
        Difference("JSON can carry FP16, so there is no need to refuse it", 400, Answers(data=[-1.5, 0, 65504])),
        "FP16/json",
    ),
    (
        Difference("JSON can carry BF16 too", 400, Answers(data=[3])),
        "BF16/json",
    ),
    (
        Difference("0 classes means the scores, as it does over HTTP", "INVALID_ARGUMENT", Answers(datatype="FP32")),
        "no classes/typed",
        "no classes/raw",
    ),
    (
        Difference("-1 means the newest version, as it does in configs", "INVALID_ARGUMENT", Answers(name="X_OUT")),
        "version -1/grpc",
    ),
    (
        Difference(
            "The protocol's text makes binary_data_output the default for every output",
            Answers(data=[1, 2]),
            Answers(parameters={"binary_data_size": 8}),
        ),
        "listed outputs with binary_data_output/http",
    ),
    (
        Difference("A returned error is a failure", (1, 0), (0, 1)),
        "successes and failures after a returned error",
    ),
]

DIFFERENCES = {case: difference for difference, *cases in _TABLE for case in cases}
