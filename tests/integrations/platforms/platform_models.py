"""Models and requests for the platforms' tests."""

import json
import shutil

import numpy as np

from tests.support.repositories import onnx_model, python_model

VECTOR = """
input [{ name: "X" data_type: TYPE_FP32 dims: [-1] }]
output [{ name: "Y" data_type: TYPE_FP32 dims: [-1] }]
"""
REQUEST = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [2], "data": [1, 2]}]}

# It sends a word at a time, and before the word "wait" waits for the file `go`.
_TALKER = """
class TritonPythonModel:
    def initialize(self, args):
        self.go = os.path.join(args["model_repository"], "go")

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for word in request.inputs()[0].as_numpy()[0].split():
                while word == b"wait" and not os.path.exists(self.go):
                    time.sleep(0.01)
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("text_output", np.array([word], object))]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
TEXT = """
input [{ name: "text_input" data_type: TYPE_STRING dims: [1] }]
output [{ name: "text_output" data_type: TYPE_STRING dims: [1] }]
"""


def multiplier(repository, name, factor, config=""):
    graph = f"g (float[N] X) => (float[N] Y) {{ F = Constant <value_float = {factor}.0> () Y = Mul(X, F) }}"
    return onnx_model(repository, name, f'backend: "onnxruntime" {config} {VECTOR}', graph)


def caller(callee="encoder", first=""):
    """The source of a model that runs the code `first`, and then passes each request on to `callee`."""
    return f"""
class TritonPythonModel:
    def execute(self, requests):
        exec({first!r})
        calls = [pb_utils.InferenceRequest(model_name="{callee}", requested_output_names=["Y"], inputs=r.inputs())
                 for r in requests]
        return [call.exec() for call in calls]
"""


def bls_archive(folder, factor):
    multiplier(folder, "encoder", factor)
    python_model(folder, "pipeline", VECTOR, caller())


def ensemble_archive(folder, factor):
    multiplier(folder, "encoder", factor)
    step = 'model_name: "encoder" model_version: -1 input_map {key: "X" value: "X"} output_map {key: "Y" value: "Y"}'
    (folder / "pipeline" / "1").mkdir(parents=True)
    config = f'name: "pipeline" platform: "ensemble" {VECTOR} ensemble_scheduling {{ step [{{ {step} }}] }}'
    (folder / "pipeline" / "config.pbtxt").write_text(config)


def crowded_archive(folder, factor):
    """An ensemble whose step quotes its name and a broken model's, beside a model that nothing refers to."""
    ensemble_archive(folder, factor)
    shutil.move(folder / "encoder", folder / "inner")
    python_model(folder, "encoder", VECTOR, f"NAMES = 'pipeline', 'broken'\n{caller('inner')}")
    python_model(folder, "broken", VECTOR, "1 / 0")
    multiplier(folder, "spare", 0)
    (folder / "code").mkdir()


def talker(repository, name="talker"):
    return python_model(repository, name, TEXT + "model_transaction_policy { decoupled: true }", _TALKER)


def binary_request():
    """The body, and the length of its JSON."""
    tensor = {"name": "X", "datatype": "FP32", "shape": [2], "parameters": {"binary_data_size": 8}}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return text + np.array([1, 2], np.float32).tobytes(), len(text)


def binary_output(body, content_type, media_type):
    size = int(content_type.removeprefix(f"{media_type};json-header-size="))
    assert json.loads(body[:size])["outputs"][0]["parameters"] == {"binary_data_size": len(body) - size}
    return np.frombuffer(body[size:], np.float32).tolist()
