"""`triton_python_backend_utils` with no server, as in a user's own unit tests."""

import struct
import subprocess
import sys

import numpy as np
import pytest

import triton_python_backend_utils as pb_utils
from tests.support.array_calls import BF16

TYPED_MODEL = """
import json

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: pb_utils.ModelConfig) -> pb_utils.ModelConfig:
        config.add_input({"name": "X", "data_type": "TYPE_FP32", "dims": [1]})
        return config

    def initialize(self, args: dict[str, str]) -> None:
        output = pb_utils.get_output_config_by_name(json.loads(args["model_config"]), "Y")
        assert output
        self.dtype = pb_utils.triton_string_to_numpy(output["data_type"])
        pb_utils.Logger.log(pb_utils.get_model_dir(), pb_utils.Logger.VERBOSE)

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        x = pb_utils.get_input_tensor_by_name(requests[0], "X")
        if x is None:
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError("no X", pb_utils.TritonError.INVALID_ARG))]
        y = pb_utils.Tensor("Y", np.sqrt(x.as_numpy()).astype(self.dtype))
        return [pb_utils.InferenceResponse([y, pb_utils.Tensor.from_dlpack("Z", x)], parameters={"n": 1})]


# Under --strict an unused ignore is an error, so this shows that the module is not just Any.
pb_utils.Tensor("Y", [1.0])  # type: ignore[arg-type]
"""


def run(folder, *arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_users_model_passes_mypy_strict(tmp_path):
    (tmp_path / "model.py").write_text(TYPED_MODEL)
    assert "Success" in run(tmp_path, "-m", "mypy", "--strict", "model.py")


def test_importing_it_brings_in_no_server_and_no_framework(tmp_path):
    modules = run(
        tmp_path, "-c", "import sys, triton_python_backend_utils, c_python_backend_utils; print(*sys.modules)"
    ).split()
    assert {"asyncio", "uvloop", "google.protobuf", "onnxruntime", "torch", "despina.engine"}.isdisjoint(modules)


def test_a_request_and_a_response_give_back_what_they_were_made_of():
    x = pb_utils.Tensor("X", np.int32([[1, 2]]))
    request = pb_utils.InferenceRequest("id", 7, [x], ["Y"], flags=1, timeout=9, parameters={"k": True})
    assert (request.request_id(), request.correlation_id(), request.flags(), request.timeout()) == ("id", 7, 1, 9)
    assert (request.parameters(), request.requested_output_names()) == ('{"k":true}', {"Y"})
    assert not request.is_cancelled()
    assert pb_utils.get_input_tensor_by_name(request, "X") is x
    assert pb_utils.get_input_tensor_by_name(request, "Z") is None
    assert (x.shape(), pb_utils.triton_to_numpy_type(x.triton_dtype())) == ([1, 2], np.int32)
    response = pb_utils.InferenceResponse(error=pb_utils.TritonError("no"))
    assert response.has_error()
    assert (response.error().message(), response.error().code()) == ("no", pb_utils.TritonError.INTERNAL)


@pytest.mark.parametrize(("name", "numpy_type"), pb_utils.TRITON_STRING_TO_NUMPY.items())
def test_datatypes_convert_both_ways(name, numpy_type):
    code = pb_utils.Tensor("X", np.zeros(1, pb_utils.triton_string_to_numpy(name))).triton_dtype()
    assert pb_utils.numpy_to_triton_type(numpy_type) == code
    assert np.dtype(pb_utils.triton_to_numpy_type(code)) == np.dtype(numpy_type)


def test_strings_serialize_with_their_lengths():
    encoded = pb_utils.serialize_byte_tensor(np.array([b"a\0", "é"], object))
    assert encoded == b"\2\0\0\0a\0\2\0\0\0\xc3\xa9"
    assert pb_utils.deserialize_bytes_tensor(encoded).tolist() == [b"a\0", "é".encode()]
    with pytest.raises(struct.error, match="past the end"):
        pb_utils.deserialize_bytes_tensor(encoded[:-1])


def test_dlpack_shares_memory_and_a_capsule_serves_once():
    array = np.float32([1, 2])
    capsule = pb_utils.Tensor("X", array).to_dlpack()
    pb_utils.Tensor.from_dlpack("Y", capsule).as_numpy()[0] = 5
    assert array.tolist() == [5, 2]
    capsule = np.float32([3]).__dlpack__()
    pb_utils.Tensor.from_dlpack("Y", capsule)
    with pytest.raises(pb_utils.TritonModelException, match="unused DLPack capsule"):
        pb_utils.Tensor.from_dlpack("Y", capsule)
    with pytest.raises(pb_utils.TritonModelException, match="holds strings"):
        pb_utils.Tensor("S", np.array([b"a"], object)).to_dlpack()


def test_bf16_needs_ml_dtypes_for_numpy_but_not_for_dlpack(monkeypatch):
    original = pb_utils.Tensor("X", np.array([1.5, -2], BF16))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ml_dtypes", None)
        copy = pb_utils.Tensor.from_dlpack("Y", original.__dlpack__(copy=True))
        with pytest.raises(pb_utils.TritonModelException, match="pip install ml_dtypes"):
            copy.as_numpy()
    original.as_numpy()[0] = 0
    np.testing.assert_array_equal(copy.as_numpy(), np.array([1.5, -2], BF16), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (pb_utils.get_model_dir, "in a unit test, patch it"),
        (lambda: pb_utils.load_model("other"), "only in a served model"),
        (lambda: pb_utils.InferenceRequest().get_response_sender(), "only on a request that `execute` was given"),
    ],
)
def test_what_cannot_work_says_why(call, message):
    with pytest.raises(pb_utils.TritonModelException, match=message):
        call()
