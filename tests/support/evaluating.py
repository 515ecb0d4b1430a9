"""Models that evaluate the Python expression which they are sent, to show the state of their worker."""

import json

from tests.support.repositories import parameters, python_model
from tests.support.server import wait_for

PORTS = 'input { name: "X" data_type: TYPE_STRING dims: [1] } output { name: "Y" data_type: TYPE_STRING dims: [1] }'
EVALUATES = """
import random, sys

class TritonPythonModel:
    def execute(self, requests):
        value = eval(requests[0].inputs()[0].as_numpy()[0], globals(), {"self": self})
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array([json.dumps(value)], object))])]
"""
SHARED = parameters(share_weights="true")
THREE = "instance_group { count: 3 kind: KIND_CPU }"


def evaluate(server, model, expression):
    return json.loads(server.infer(model, ("X", "BYTES", [1], [expression])).data("Y")[0])


def load(server, model):
    assert server.post(f"/v2/repository/models/{model}/load").status == 200


def unload(server, model):
    assert server.post(f"/v2/repository/models/{model}/unload").status == 200


def shared_model(repository, name, initialize, config=THREE):
    source = f"""{EVALUATES}
    def initialize(self, args):
        self.folder = os.path.dirname(args["model_repository"])
        self.note("initialize")
        {initialize}

    def finalize(self):
        self.note("finalize")

    def note(self, event):
        with open(f"{{self.folder}}/{name}.events", "a") as file:
            print(event, file=file)
"""
    python_model(repository, name, PORTS + config + SHARED, source)


def events(repository, name):
    return (repository / f"{name}.events").read_text().split()


def from_each_instance(server, model, expression, count=3):
    answers = {}

    def ask():
        pid, value = evaluate(server, model, f"[os.getpid(), {expression}]")
        answers.setdefault(pid, value)
        return len(answers) == count

    wait_for(ask, "an answer from each instance")
    return answers
