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


def chain(repository, name, *steps):
    """Writes an ensemble whose steps, each a model and a version, run one after another."""
    tensors = ["X", *(f"T{number}" for number in range(1, len(steps))), "Y"]
    written = [
        f'{{ model_name: "{model}" model_version: {version} input_map {{ key: "X" value: "{taken}" }} '
        f'output_map {{ key: "Y" value: "{given}" }} }}'
        for (model, version), taken, given in zip(steps, tensors, tensors[1:], strict=False)
    ]
    config = f'platform: "ensemble" {BATCHES} ensemble_scheduling {{ step [{", ".join(written)}] }}'
    return write_model(repository, name, config, {})


def versions(repository, name, *seconds):
    """Writes a model that serves a version for each of these times, from version 1 on."""
    for version, each in enumerate(seconds, 1):
        source = _SLEEPER.replace("self.seconds)", f"{each})")
        python_model(repository, name, BATCHES + parameter("seconds", 0) + "version_policy { all {} }", source, version)
