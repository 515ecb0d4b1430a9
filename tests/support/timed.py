"""Models that take a given time, or call others. Each has the input X and the output Y."""

from tests.support.repositories import python_model, write_model

BATCHES = """
max_batch_size: 8
input [{ name: "X" data_type: TYPE_FP32 dims: [-1] }]
output [{ name: "Y" data_type: TYPE_FP32 dims: [-1] }]
"""

# A batch takes the same time whatever its size, as on a GPU. A request may bring its own `seconds`.
_SLEEPER = """
class TritonPythonModel:
    def initialize(self, args):
        self.seconds = json.loads(args["model_config"])["parameters"]["seconds"]["string_value"]

    def execute(self, requests):
        time.sleep(float(json.loads(requests[0].parameters()).get("seconds", self.seconds)))
        assert requests[0].request_id() != "wrong"
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]
"""
_CALLER = """
import asyncio

def last(responses):
    return next((each for each in responses if each.has_error()), responses[-1])

class TritonPythonModel:
    def initialize(self, args):
        self.callees = json.loads(args["model_config"])["parameters"]["callees"]["string_value"].split()

    def calls(self, request):
        asked = {"requested_output_names": ["Y"], "inputs": request.inputs()}
        return [pb_utils.InferenceRequest(model_name=name, **asked) for name in self.callees]
"""
ONE_BY_ONE = """
    def execute(self, requests):
        return [last([call.exec() for call in self.calls(r)]) for r in requests]
"""
AWAITING_EACH = """
    async def execute(self, requests):
        return [last([await call.async_exec() for call in self.calls(r)]) for r in requests]
"""
AT_ONCE = """
    async def execute(self, requests):
        return [last(await asyncio.gather(*(call.async_exec() for call in self.calls(r)))) for r in requests]
"""


def parameter(key, value):
    return f' parameters {{ key: "{key}" value {{ string_value: "{value}" }} }} '


def sleeper(repository, name, seconds=0, config=""):
    return python_model(repository, name, BATCHES + parameter("seconds", seconds) + config, _SLEEPER)


def caller(repository, name, callees, execute=ONE_BY_ONE, config=""):
    """Writes a model that calls `callees`, and fails if any of those calls does."""
    return python_model(repository, name, BATCHES + parameter("callees", " ".join(callees)) + config, _CALLER + execute)


def ensemble(repository, name, first, second, config=""):
    steps = [
        f'{{ model_name: "{model}" model_version: -1 input_map {{ key: "X" value: "{taken}" }} '
        f'output_map {{ key: "Y" value: "{given}" }} }}'
        for model, taken, given in ((first, "X", "T"), (second, "T", "Y"))
    ]
    config = f'platform: "ensemble" {BATCHES} {config} ensemble_scheduling {{ step [{", ".join(steps)}] }}'
    return write_model(repository, name, config, {})
