"""Writes model repositories."""

import textwrap

import onnx

# For sequence_batching. The default of a second is too short on a busy machine.
FOREVER = "max_sequence_idle_microseconds: 600000000"

PREAMBLE = "import json, os, time\nimport numpy as np\nimport triton_python_backend_utils as pb_utils\n\n"


def echo_source(answer="t.as_numpy()"):
    """A model that answers each input `t`, called NAME, with `answer` as the output NAME_OUT."""
    return f"""
class TritonPythonModel:
    def execute(self, requests):
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor(t.name() + "_OUT", {answer}) for t in request.inputs()])
            for request in requests
        ]
"""


ECHO = echo_source()


def write_model(repository, name, config, files, version=1):
    folder = repository / name
    (folder / str(version)).mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.pbtxt").write_text(textwrap.dedent(config))
    for file, content in files.items():
        (folder / str(version) / file).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def python_config(config):
    return 'backend: "python"\n' + textwrap.dedent(config)


def python_model(repository, name, config, source=ECHO, version=1):
    """`source` follows the imports of json, os, time, np and pb_utils."""
    config = None if config is None else python_config(config)
    return write_model(repository, name, config, {"model.py": PREAMBLE + textwrap.dedent(source)}, version)


def onnx_bytes(graph):
    """`graph` is in ONNX's text format: `g (float[N] X) => (float[N] Y) { Y = Neg(X) }`."""
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]>\n{graph}').SerializeToString()


def onnx_model(repository, name, config, graph, version=1):
    return write_model(repository, name, config, {"model.onnx": onnx_bytes(graph)}, version)


def parameters(**values):
    """Returns config.pbtxt's `parameters`, one on each line."""
    return "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{text}" }} }}\n' for key, text in values.items()
    )
