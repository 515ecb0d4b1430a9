"""Inputs that once broke a target, by target. The tests run them all."""

_HUGE_DIMS = b"dims: [%b]" % b",".join([b"9223372036854775807"] * 250)  # their product has too many digits to print

FINDINGS = {
    "http1": {"a bare LF": b"\0GET /\nA: b\r\n\r\n"},
    "config_text": {
        "an infinite enum": b'{"input":[{"data_type":1e999}]}',
        "a whole number past any float": b'{"sequence_batching":{"direct":{"minimum_slot_utilization":%d}}}' % 10**400,
        "half a surrogate pair for a field": rb'{"\ud800":1}',
        "half a surrogate pair for an enum": rb'{"input":[{"data_type":"\ud800"}]}',
        "floats that JSON lacks": b"""backend: "python" sequence_batching {
            control_input { name: "S" control { fp32_false_true: [nan, inf] } } }""",
        "a warm-up's dimensions": b"""backend: "python" model_warmup { batch_size: 1
            inputs { key: "X" value { data_type: TYPE_FP32 %b input_data_file: "row" } } }"""
        % _HUGE_DIMS,
        "a state's dimensions": b"""backend: "python" sequence_batching {
            state { input_name: "A" output_name: "B" data_type: TYPE_INT32 %b
            initial_state { data_type: TYPE_INT32 %b data_file: "start" } } }"""
        % (_HUGE_DIMS, _HUGE_DIMS),
    },
}
