"""What `despina check` reads in Python files. Each case is a model of one repository, which is checked once."""

import json
import os

import pytest

from tests.support.repositories import write_model
from tests.support.tools import despina

HEAD = "import os, numpy as np, triton_python_backend_utils as pb_utils, c_python_backend_utils\n"
CLASS = "class TritonPythonModel:\n    def execute(self, requests): pass\n"
TENSORS = 'input { name: "X" data_type: TYPE_FP32 dims: [1] } output { name: "Y" data_type: TYPE_FP32 dims: [1] }\n'

# In each, the last line is the one to be found.
SETS_VARIABLE = [
    'os.environ["CUDA_VISIBLE_DEVICES"] = "1"',
    'def initialize(args):\n    os.environ["CUDA_VISIBLE_DEVICES"] = args["model_instance_device_id"]',
    'os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")',
    'os.environ.update({"A": "b", "CUDA_VISIBLE_DEVICES": "0"})',
    'os.environ.update(CUDA_VISIBLE_DEVICES="0")',
    'os.environ |= {"CUDA_VISIBLE_DEVICES": "0"}',
    'os.putenv("CUDA_VISIBLE_DEVICES", "0")',
    'from os import environ as e\ne["CUDA_VISIBLE_DEVICES"] = ""',
    'import os as system\nKEY = "CUDA_VISIBLE_DEVICES"\nenv = system.environ\nenv[KEY] = "0"',
    'del os.environ["CUDA_VISIBLE_DEVICES"]',
]
FIXES_DEVICE = [
    'model.to("cuda:0")',
    'device = "cuda:1" if available else "cpu"',
    'GPU = 2\ndevice = f"cuda:{GPU}"',
    'x.to("cuda:%d" % 1)',
    'GPU = 1\nx.to("cuda:{}".format(GPU))',
    'x.to("cuda:" + str(1))',
    "torch.cuda.set_device(0)",
    'torch.device("cuda", 1)',
    "load().cuda(1)",
    "def f():\n    import torch\n    x.to(0)",
    'Session(providers=[("CUDAExecutionProvider", {"device_id": 0})])',
    "pipeline(task, device=0)",
    'load(device_map={"": 0})',
    "def f(self):\n    self.gpu = 0\n    cupy.cuda.Device(self.gpu).use()",
    'tf.device("/GPU:0")',
]
INNOCENT = [
    'def f(n):\n    x.to("cuda:%d" % n).to("cuda:" + str(n)).to("cuda:{}".format(n))',
    '# os.environ["CUDA_VISIBLE_DEVICES"] = "0"; x.to("cuda:0")\n"""cuda:0"""',
    'seen = os.environ["CUDA_VISIBLE_DEVICES"], os.environ.get("CUDA_VISIBLE_DEVICES")',
    'env = os.environ.copy()\nenv["CUDA_VISIBLE_DEVICES"] = "0"',
    "def f(args):\n    n = int(args['model_instance_device_id'])\n    x.cuda(n).to(f'cuda:{n}', device=n)",
    "def f(args):\n    n = 0\n    if gpu:\n        n = args['model_instance_device_id']\n    torch.cuda.set_device(n)",
    'x.cuda().to("cuda"); pipeline(device=-1); Session({"device_id": args["model_instance_device_id"]})',
    'if device == "cuda:0" or device in ("cuda:1", "cuda:2"): log("running on cuda:0")',
    'parameters.get("device", "cuda:0"); bind(device_type="cpu", device_id=0)',
    "pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, device_id=0)",
    "try:\n    import not_installed\nexcept ImportError:\n    pass",
    "import sys\nsys.path.append('/opt/lib')\nimport not_installed",
]
# A model's files, and all that is to be found in them.
MODELS = {
    "nameless": (
        {"model.py": "\nclass Model:\n    def execute(self, requests): pass"},
        ["error model.py:2 rename Model to TritonPythonModel"],
    ),
    "idle": (
        {"model.py": "class TritonPythonModel:\n    def initialize(self): pass\n    def excute(self, r): pass"},
        ["error model.py:1 did you mean 'excute'", "error model.py:2 write def initialize(self, args)"],
    ),
    "bound_hook": (
        {"model.py": CLASS + "    def auto_complete_config(self, config): pass"},
        ["error model.py:3 @staticmethod"],
    ),
    "returns": ({"model.py": CLASS + "return"}, ["error model.py:3 'return' outside function"]),
    "wide": ({"model.py": CLASS.encode("utf-16")}, ["error model.py:1 save it as UTF-8"]),
    "windows": ({"model.py": ("\ufeff" + CLASS).replace("\n", "\r\n")}, []),
    "inherits": ({"model.py": "from base import B\nclass TritonPythonModel(B): pass", "base.py": "class B: pass"}, []),
    "imports_it": ({"model.py": "from .other import TritonPythonModel", "other.py": CLASS}, []),
    "siblings": (
        {"model.py": "import needed\n" + CLASS, "needed.py": "\ndef (", "spare.py": "def (", "x.py": "x.cuda(1)"},
        ["error needed.py:2 SyntaxError", "warning spare.py:1 SyntaxError", "warning x.py:1 fails on a KIND_GPU"],
    ),
    "lacks": ({"model.py": "import helprs\n" + CLASS, "helpers.py": ""}, ["warning model.py:1 did you mean 'helpers'"]),
    "calls": (
        {"model.py": HEAD + CLASS + 'pb_utils.InferenceRequest(model_name="windoes")'},
        ["warning model.py:4 did you mean 'windows'"],
    ),
    "places_itself": ({"model.py": CLASS + "x.cuda(1)"}, []),
}
SNIPPETS = [*SETS_VARIABLE, *FIXES_DEVICE, *INNOCENT]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for number, snippet in enumerate(SNIPPETS):
        write_model(repository, f"snippet{number}", TENSORS, {"model.py": f"{HEAD}{snippet}\n{CLASS}"})
    for name, (files, _) in MODELS.items():
        config = TENSORS + "instance_group { kind: KIND_MODEL }" * (name == "places_itself")
        write_model(repository, name, config, files)
    findings = json.loads(despina("check", repository, "--json").stdout)["findings"]
    return lambda model: [
        f"{each['severity']} {os.path.basename(each['file'])}:{each['line']} {each['message']}; {each['fix']}"
        for each in findings
        if each["model"] == model
    ]


@pytest.mark.parametrize("snippet", [*SETS_VARIABLE, *FIXES_DEVICE])
def test_choosing_a_gpu_is_found(found, snippet):
    (finding,) = found(f"snippet{SNIPPETS.index(snippet)}")
    assert finding.startswith(f"warning model.py:{len(snippet.splitlines()) + 1} ")
    assert ("sets CUDA_VISIBLE_DEVICES" if snippet in SETS_VARIABLE else "hard-codes a device") in finding


@pytest.mark.parametrize("snippet", INNOCENT)
def test_there_is_no_false_alarm(found, snippet):
    assert found(f"snippet{SNIPPETS.index(snippet)}") == []


@pytest.mark.parametrize("name", MODELS)
def test_a_models_files(found, name):
    findings, expected = found(name), [each.split(" ", 2) for each in MODELS[name][1]]
    assert len(findings) == len(expected), findings
    for finding, (severity, place, words) in zip(findings, expected, strict=True):
        assert finding.startswith(f"{severity} {place} ") and words in finding
