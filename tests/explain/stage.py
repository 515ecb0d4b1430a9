"""Models with staged faults, and traffic for them."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.models import python_model

TENSORS = """
input [{ name: "X" data_type: TYPE_FP32 dims: [-1] }]
output [{ name: "Y" data_type: TYPE_FP32 dims: [-1] }]
"""
BATCHES = "max_batch_size: 8\n" + TENSORS

# A batch takes the same time whatever its size, as on a GPU.
_SLEEPER = """
class TritonPythonModel:
    def execute(self, requests):
        if requests[0].request_id() == "crash":
            os._exit(1)
        time.sleep(SECONDS)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]
"""
_CALLER = """
import asyncio

def calls(request):
    asked = {"requested_output_names": ["Y"], "inputs": request.inputs()}
    return [pb_utils.InferenceRequest(model_name=name, **asked) for name in NAMES]

class TritonPythonModel:
"""
_ONE_BY_ONE = """
    def execute(self, requests):
        return [[call.exec() for call in calls(request)][-1] for request in requests]
"""
_AT_ONCE = """
    async def execute(self, requests):
        return [(await asyncio.gather(*(call.async_exec() for call in calls(r))))[-1] for r in requests]
"""


def sleeper(repository, name, seconds, config=""):
    return python_model(repository, name, BATCHES + config, _SLEEPER.replace("SECONDS", str(seconds)))


def caller(repository, name, callees, at_once=False):
    source = _CALLER.replace("NAMES", repr(callees)) + (_AT_ONCE if at_once else _ONE_BY_ONE)
    return python_model(repository, name, BATCHES, source)


def ensemble(repository, name, *steps):
    """Each step is a model, the tensor that it takes, and the one that it gives."""
    texts = [
        f'{{ model_name: "{model}" model_version: -1 input_map {{ key: "X" value: "{taken}" }} '
        f'output_map {{ key: "Y" value: "{given}" }} }}'
        for model, taken, given in steps
    ]
    (repository / name / "1").mkdir(parents=True)
    config = f'platform: "ensemble" {BATCHES} ensemble_scheduling {{ step [{", ".join(texts)}] }}'
    (repository / name / "config.pbtxt").write_text(config)


def send(server, model, clients=1, each=12, width=lambda client: 4):
    def client(number):
        for _ in range(each):
            reply = server.infer(model, ("X", "FP32", [1, width(number)], [0] * width(number)))
            assert reply.status == 200, reply.body

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
