"""A model tries each argument of `pb_utils` in both servers, and reports the result or the type of the exception."""

import json
import textwrap

import pytest

from tests.compat import harness
from tests.e2e.bls.bls_models import COUNTER, FLOATS, SCRIPTED, SCRIPTED_CONFIG
from tests.support.repositories import python_model

PRELUDE = """
import c_python_backend_utils as c
import enum
from c_python_backend_utils import *
from triton_python_backend_utils import *

X = Tensor("X", np.float32([1]))
families = []  # Triton can crash when one is dropped
CONFIG = '{"name": "m", "max_batch_size": 0, "input": [], "output": []}'

class Word(str, enum.Enum):
    ECHO = "echo"

def R(**options):
    return InferenceRequest(**{"model_name": "echo", "inputs": [X], "requested_output_names": ["Y"], **options})

def said(**options):
    return shown(R(**options).exec())

def shown(response):
    return "error" if response.has_error() else [[t.name(), t.as_numpy().tolist()] for t in response.output_tensors()]

def family(kind=MetricFamily.GAUGE):
    families.append(MetricFamily(f"family_{len(families)}", "", kind))
    return families[-1]

def after(method, value):
    families.append(metric := family().Metric())
    getattr(metric, method)(value)
    return metric.value()

def made(_):
    return "made"

def public(value):
    return {name for name in dir(value) if not name.startswith("_")}
"""

# Answers by its sender, and keeps what each `send` did for a later request to read.
SENDER = """
FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def reply(value):
    return pb_utils.InferenceResponse([pb_utils.Tensor("RESULT", np.array([json.dumps(value)], dtype=object))])

class TritonPythonModel:
    def execute(self, requests):
        code, send = requests[0].inputs()[0].as_numpy()[0].decode(), requests[0].get_response_sender().send
        if code == "report":
            return [reply(self.seen)]
        self.seen = []
        for call in code.split(";"):
            try:
                self.seen.append(eval(call.strip()))
            except Exception as error:
                self.seen.append(type(error).__name__)
"""
ECHO = """
class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]
"""
HOOK = """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "X", "data_type": "type_fp32", "dims": (-1)})
        config.add_output({"name": "Y", "data_type": 11, "dims": (2, "3")})
        return config
"""

# What the server, and not the stub, refuses about a metric is left out: Triton may crash on that.
SAME = r"""
said(model_name=b"echo")
said(model_name=bytearray(b"echo"))
said(model_name=np.array([b"echo"], object)[0])
said(model_name=np.array([b"echo"])[0])
said(model_name=np.str_("echo"))
said(model_name=Word.ECHO)
said(model_name=b"\xff")
said(model_name="")
R(model_name=None)
R(model_name=3)
R(model_name="\ud800")
R(model_name=np.array([b"echo"], object))
R(request_id=b"r").request_id()
R(request_id=bytearray("é", "utf-8")).request_id()
said(request_id=b"\xff\xfe")
R(request_id=None)
R(request_id=1)
R(request_id="\ud800")
said(requested_output_names=(b"Y",))
said(requested_output_names=np.array([b"Y"], object))
said(requested_output_names=np.array(["Y"]))
R(requested_output_names=["Y", bytearray(b"Y")]).requested_output_names() == {"Y"}
R(requested_output_names="Y")
R(requested_output_names=b"Y")
R(requested_output_names=[1])
R(requested_output_names=None)
said(inputs=(X,))
R(inputs=X)
R(inputs=None)
R(inputs=[X, None])
InferenceResponse([None])
R(flags=np.int32([1, 1]))
R(timeout=np.int32([1, 1]))
R(correlation_id=np.uint64([0, 0]))
R(parameters=np.int8([1, 2]))
Logger.log("a", np.int8([1, 2]))
is_model_ready("echo", None)
R(inputs=[np.float32([1])])
said(model_version=np.int32(1))
said(model_version=np.int64([1]))
said(model_version=np.float32(1))
said(model_version=True)
said(model_version=0)
R(model_version="latest")
R(model_version="")
R(model_version=None)
R(model_version=2**63)
R(flags=np.uint8(3)).flags()
R(flags=np.int32([2])).flags()
R(flags=np.True_).flags()
R(flags=-1)
R(flags=2**32)
R(flags="start")
(r := R(), r.set_flags(np.int64(2)), r.flags())[2]
R().set_flags(None)
R().set_flags(-1)
R(timeout=np.uint64(2**63)).timeout()
R(timeout=2**64)
R(timeout=[1])
R(correlation_id=2**64 - 1).correlation_id()
R(correlation_id=np.str_("c")).correlation_id()
R(correlation_id=True).correlation_id()
R(correlation_id=None)
R(correlation_id=-1)
R(correlation_id=2**64)
R(correlation_id=[1])
json.loads(R(parameters=None).parameters())
json.loads(R(parameters={"a": True, "b": -2, Word.ECHO: "é"}).parameters())
R(parameters={1: 1})
R(parameters={"a": None})
R(parameters={"a": [1]})
R(parameters={"a": b"x"})
R(parameters=[1])
R(parameters="text")
R(parameters=3)
said(preferred_memory=PreferredMemory(TRITONSERVER_MEMORY_CPU, np.int32(0)))
said(preferred_memory=PreferredMemory(preferred_memory_type=c.MemoryType(1), preferred_device_id=0))
R(preferred_memory=TRITONSERVER_MEMORY_CPU)
PreferredMemory("cpu")
PreferredMemory(TRITONSERVER_MEMORY_CPU, None)
said(trace=R().trace())
R().trace().get_context()
shown(InferenceRequest("r", 0, [X], ["Y"], "echo", 1, 0, 0).exec())
R(unknown=1)
shown(R().exec(decoupled=np.False_))
[shown(r) for r in R().exec(1)]
[shown(r) for r in await R().async_exec(decoupled=np.True_)]
[len(list(it)) for it in [R(model_name="counter", inputs=[Tensor("X", np.float32([3]))]).exec(True)] * 3]
[shown(next(it := R(model_name="counter").exec(True))), len(list(it)), len(list(it))]
[shown(r) for r in c.ResponseIterator(InferenceResponse([X]))]
c.ResponseIterator([])
[shown(f.result()) for f in (await asyncio.wait([R().async_exec(), R().async_exec()]))[0]]
[shown(await (f := R().async_exec())), f.done(), shown(await f), asyncio.isfuture(f)]
[shown(await f) for f in asyncio.as_completed([R().async_exec()])]
shown(await asyncio.wait_for(R().async_exec(), 30))
Tensor(b"X", np.int8([1])).name()
Tensor(bytearray(b"X"), np.int8([1])).name()
said(inputs=[Tensor(np.str_("X"), np.float32([1]))])
said(inputs=[Tensor(np.bytes_(b"X"), np.float32([1]))])
Tensor("", np.int8([1]))
Tensor(b"", np.int8([1]))
Tensor(None, np.int8([1]))
Tensor(1, np.int8([1]))
Tensor("X", [1])
Tensor("X", None)
Tensor("X", np.complex64([1]))
Tensor("X", np.array(1, np.int8)).shape()
Tensor("X", np.int8([[1, 2]]).T).as_numpy().tolist()
Tensor("X", np.array([], object)).shape()
Tensor("X", np.longlong([1])).shape()
Tensor.from_dlpack(b"Z", X.to_dlpack()).name()
Tensor.from_dlpack("Z", X).as_numpy().tolist()
Tensor.from_dlpack("", X)
Tensor.from_dlpack(None, X)
Tensor.from_dlpack("Z", [1])
Tensor.from_dlpack("Z", None)
Tensor("X", np.array([b"a"], object)).to_dlpack()
[made(X.__dlpack__(stream=None)), X.__dlpack_device__(), X.is_cpu()]
shown(InferenceResponse((X,)))
shown(InferenceResponse(output_tensors=[X], error=None))
[shown(InferenceResponse()), InferenceResponse().error()]
shown(InferenceResponse([X], TritonError("no")))
InferenceResponse(X)
InferenceResponse([1])
[TritonError(text).message() for text in (b"no", bytearray(b"no"), np.str_("no"), "")]
[int(TritonError("no").code()), TritonError(message="no", code=TritonError.NOT_FOUND).code().name]
TritonError("no", getattr(TritonError, "__ErrorCode")(5)).code() == TritonError.UNSUPPORTED
TritonError("no", None)
TritonError("no", "INTERNAL")
TritonError()
[str(TritonModelException("no")), TritonModelException("no", 1).args, issubclass(TritonModelException, Exception)]
[Logger.log(message=b"a", level=Logger.VERBOSE), Logger.log_info(message=b"a"), Logger.log_warn(bytearray(b"a"))]
Logger.log("a", "INFO")
Logger.log("a", None)
{name: int(member) for name, member in Logger.LogLevel.__members__.items()}
{name: member.value for name, member in c.MemoryType.__members__.items()}
{name: member.value for name, member in c.MetricKind.__members__.items()}
[c.GAUGE == MetricFamily.GAUGE, MetricFamily.COUNTER.name, c.TRITONSERVER_MEMORY_GPU == TRITONSERVER_MEMORY_GPU]
made(MetricFamily(name=b"in_bytes", description=bytearray(b"text"), kind=c.COUNTER))
MetricFamily(None, "", c.GAUGE)
MetricFamily("a", None, c.GAUGE)
MetricFamily("a", "", "GAUGE")
MetricFamily("a", "", 3)
isinstance(family().Metric(labels=None, buckets=None), c.Metric)
made(family().Metric({np.str_("a"): np.str_("b"), "c": Word.ECHO}))
family().Metric(["a"])
made(family(c.HISTOGRAM).Metric(buckets=[1, np.float32(2), np.int8(3)]))
family(c.HISTOGRAM).Metric(buckets=1)
family(c.HISTOGRAM).Metric(buckets=["1"])
[after("set", value) for value in (np.float32(1.5), np.int8(2), True, np.float32([3]), np.array(4))]
after("increment", "1")
after("set", None)
[is_model_ready(b"echo"), is_model_ready(model_name=bytearray(b"echo"), model_version=b"1")]
is_model_ready("echo", b"2")
is_model_ready(np.str_("echo"), np.str_("1"))
is_model_ready(None)
is_model_ready(1)
[load_model(b"spare"), is_model_ready("spare")]
load_model(model_name="spare", config=b"", files=None)
load_model("nobody")
load_model(None)
load_model("spare", None)
load_model("spare", {})
load_model("spare", "", [1])
load_model("spare", "{}", {"file:1/a": 1})
unload_model(None)
[os.path.basename(pb_utils.get_model_dir())]
[np is pb_utils.np, json is pb_utils.json, struct.calcsize("<I"), c.Tensor is Tensor, c.load_model is load_model]
c.shared_memory.free_memory() > 0
ModelConfig(model_config=CONFIG.encode())._model_config
[serialize_byte_tensor(np.int8([1])), len(serialize_byte_tensor(np.array([], object)))]
list(serialize_byte_tensor(input_tensor=np.array([[b"a", 1], ["é", None]], object).T))
[repr(deserialize_bytes_tensor(kind(b"\1\0\0\0a"))) for kind in (bytes, bytearray, memoryview)]
repr(deserialize_bytes_tensor(encoded_tensor=np.uint8([1, 0, 0, 0, 97])))
deserialize_bytes_tensor(()).shape
deserialize_bytes_tensor(b"\2\0\0\0a")
[numpy_to_triton_type(each) for each in (np.dtype("f4"), np.bytes_, np.object_, np.complex64, None, "junk", 3)]
[triton_to_numpy_type(data_type=each) for each in (0, 1, np.int8(11), None)] == [None, np.bool_, np.float32, None]
triton_string_to_numpy("FP32")
[get_input_tensor_by_name(inference_request=R(), name="X").name(), get_input_tensor_by_name(R(), None)]
[get_input_config_by_name(model_config={}, name="X"), using_decoupled_model_transaction_policy(model_config={})]
""".strip().splitlines()

SENDS = [
    "send(reply(1), FINAL)",
    "send(reply(1)); send(flags=FINAL)",
    "send(response=reply(1), flags=np.int8(0)); send(None, np.True_)",
    "send(reply(1)); send(reply(2)); send(reply(3), FINAL); send(flags=FINAL); send(flags=FINAL)",
    "send(flags=FINAL); send(); send(reply(1), 2); send(reply(2), FINAL); send(reply(3))",
    "send([]); send(reply(1), None); send(reply(1), -1); send(reply(1), 'final'); send(reply(2), FINAL)",
]


@pytest.fixture(scope="module")
def clients(tmp_path_factory, serve_for_module):
    repository = tmp_path_factory.mktemp("models")
    for name in ("echo", "spare"):
        python_model(repository, name, FLOATS, ECHO)
    python_model(repository, "counter", FLOATS + "model_transaction_policy { decoupled: true }", COUNTER)
    python_model(repository, "caller", SCRIPTED_CONFIG, SCRIPTED + PRELUDE)
    python_model(repository, "sender", SCRIPTED_CONFIG, SENDER)
    python_model(repository, "completed", "", ECHO + HOOK)
    flags = ["--model-control-mode=explicit", "--load-model=*"]
    with harness.both(serve_for_module, repository, tmp_path_factory.mktemp("triton") / "log", *flags) as clients:
        yield clients


def run(client, code, model="caller"):
    body = {"inputs": [{"name": "CODE", "datatype": "BYTES", "shape": [1], "data": [code]}]}
    return json.loads(client.post_infer(model, body)["outputs"][0]["data"][0])


@pytest.mark.parametrize("expression", SAME)
def test_the_result_or_the_exceptions_type_is_the_same(clients, expression):
    code = f"""
    try:
        return json.loads(json.dumps({expression}, default=lambda value: "an object"))
    except Exception as error:
        assert not isinstance(error, NameError), error
        return "raises " + type(error).__name__
    """
    ours, theirs = (run(client, textwrap.dedent(code)) for client in clients)
    assert ours == theirs


def test_every_name_of_the_two_modules_and_their_classes_is_there(clients):
    code = """
    found = [f"{module.__name__}.{name}" for module in (pb_utils, c) for name in public(module)]
    classes = [ModelConfig, *(value for name in public(c) if isinstance(value := getattr(c, name), type))]
    classes = [each for each in classes if not hasattr(each, "__members__")]
    return found + [f"{each.__name__}.{name}" for each in classes for name in public(each)]
    """
    ours, theirs = (set(run(client, code)) for client in clients)
    assert "c_python_backend_utils.Tensor" in theirs
    assert theirs - ours == set()


def test_auto_complete_takes_a_tensor_in_any_form_of_protobufs_json(clients):
    ours, theirs = (client.get("/v2/models/completed") for client in clients)
    assert ours == theirs
    assert ours["inputs"] == [{"name": "X", "datatype": "FP32", "shape": [-1]}]


@pytest.mark.parametrize("calls", SENDS)
def test_a_model_that_is_not_decoupled_sends_alike(clients, calls):
    ours, theirs = ([run(client, code, "sender") for code in (calls, "report")] for client in clients)
    assert ours == theirs


def test_unloading_takes_bytes_and_numpys_booleans(clients):
    """It comes last, since Triton 2.51 can crash on a load that follows an unload."""
    code = 'return [unload_model(model_name=b"spare", unload_dependents=np.False_)]'
    assert [run(client, code) for client in clients] == [[None], [None]]
