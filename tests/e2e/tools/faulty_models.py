"""Models with one fault each, and how a user would follow the advice about it."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.e2e.environments.make_environments import in_environment, make_venv, pack, parameter, site_packages
from tests.support.repositories import ECHO, PREAMBLE, onnx_bytes

X = 'input { name: "X" data_type: TYPE_FP32 dims: [3] }\n'
Y = 'output { name: "Y" data_type: TYPE_FP32 dims: [3] }\n'
PORTS = "max_batch_size: 8\n" + X + Y
ONNX = {"1/model.onnx": onnx_bytes("g (float[N, 3] X) => (float[N, 3] Y) { Y = Neg(X) }")}
ENVIRONMENT = PORTS + in_environment("$$TRITON_MODEL_DIRECTORY/env")
BATCH_INPUT = 'batch_input { kind: BATCH_ELEMENT_COUNT target_name: "N" data_type: TYPE_INT32 source_input: "X" }\n'
STACKED = "class TritonPythonModel:\n    def execute_stacked(self, inputs): return {'Y': inputs['X']}\n"
INHERITS = "from base import Base\nclass TritonPythonModel(Base): pass\n"
STEP = """platform: "ensemble" ensemble_scheduling { step {
    model_name: "sound" model_version: -1 input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" }
} }
"""
HISTOGRAM = """model_metrics { metric_control {
    metric_identifier { family: "despina_batch_size" } histogram_options { buckets: [1] }
} }
"""
WARMUP = """model_warmup {
    name: "w" batch_size: 1 inputs { key: "X" value { data_type: TYPE_FP32 dims: [3] zero_data: true } }
}
"""
MEANT = r"did you mean '(.+?)'"
WRITE = r"write (.+?)(?:,? as |, or |, with |$)"


def python(source=ECHO):
    return {"1/model.py": (PREAMBLE + source).encode()}


@dataclass
class Case:
    """`follow(folder, value)` mends the model, where `value` is what the pattern `advice` takes from the message."""

    config: str
    advice: str
    follow: Callable
    files: dict = field(default_factory=python)
    prepare: Callable = lambda folder: None
    server_says: bool = True  # at load

    def write(self, folder):
        (folder / "1").mkdir(parents=True)
        for name, content in {"config.pbtxt": self.config.encode(), **self.files}.items():
            (folder / name).write_bytes(content)
        self.prepare(folder)


def put(old, new="{}", file="config.pbtxt"):
    """Replaces `old` with `new`, in which {} is the advice's value."""

    def follow(folder, value):
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new.replace("{}", value), 1))

    return follow


def mistake(right, wrong, advice=WRITE, config=PORTS, new="{}", **options):
    """A config that has `wrong` in the place of `right`. The advice's value replaces it."""
    assert right in config
    return Case(config.replace(right, wrong, 1), advice, put(wrong, new), **options)


def surplus(text, advice="remove it", config=PORTS, **options):
    return Case(config + text, advice, put(text, ""), **options)


def misspelt(key, value, **options):
    return Case(PORTS + parameter(key, value), MEANT, put(key), **options)


def code(source, advice, old, new="{}", config=PORTS, **options):
    return Case(config, advice, put(old, new, "1/model.py"), python(source), **options)


def old_venv(root):
    """An environment whose Python claims to be 3.8."""
    (site_packages(make_venv(root)) / "old.pth").write_text("import sys; sys.version_info = (3, 8, 0)\n")
    return root


def packed(make):
    def prepare(folder):
        pack(make(folder / "unpacked"), folder / "env")
        shutil.rmtree(folder / "unpacked")

    return prepare


def remake(folder, value):
    shutil.rmtree(folder / "env") if (folder / "env").is_dir() else (folder / "env").unlink()
    make_venv(folder / "env")


def environment(prepare, advice):
    return Case(ENVIRONMENT, advice, remake, prepare=prepare)


def bare_venv(root):
    return make_venv(root, numpy=False)


CASES = {
    # The config's text.
    "field": mistake("max_batch_size", "max_batch_sze", MEANT),
    "alias": mistake("dims", "shape"),
    "abbreviation": Case(PORTS + "params { key: 'a' }", WRITE, put("params")),
    "enum": mistake("TYPE_FP32", "float32"),
    "quoted_number": mistake("8", '"8"'),
    "unquoted_text": mistake('name: "X"', "name: X"),
    "other_meaning": surplus("min_batch_size: 2"),
    "other_type": mistake("TYPE_FP32", "TYPE_FP8", r"write one of .*(TYPE_FP32),[^(]*$"),
    "unit": Case(PORTS + "dynamic_batching { max_queue_delay_ms: 1 }", WRITE, put("max_queue_delay_ms: 1", "{}: 1000")),
    "misplaced": Case(PORTS + "count: 1", r"move it inside (\w+)", put("count: 1", "{} { count: 1 }")),
    # Its meaning.
    "backend": Case('backend: "onnx"\n' + PORTS, MEANT, put("onnx"), ONNX),
    "name": surplus('name: "other"', "remove name"),
    "zero_size": mistake("[3]", "[0]"),
    "negative_batch": mistake("8", "-8", r"write (\d+)"),
    "preferred": Case(
        PORTS + "dynamic_batching { preferred_batch_size: 16 }", r"or set (.+)", put("max_batch_size: 8")
    ),
    "no_gpu": Case(PORTS + "instance_group { kind: KIND_GPU }", WRITE, put("kind: KIND_GPU")),
    "twice": Case(PORTS + Y, "remove this one", put(Y, "")),
    "idle_field": surplus("optimization { eager_batching: true }"),
    "priorities": Case(
        PORTS + "dynamic_batching { default_priority_level: 1 }",
        r"(\w+) is not set; set that",
        put("default_p", "{}: 2 default_p"),
    ),
    "skipped_warmup": mistake("batch_size: 1", "batch_size: 0", r"set (batch_size.+)", PORTS + WARMUP),
    "large_warmup": mistake("batch_size: 1", "batch_size: 9", config=PORTS + WARMUP),
    "absent_version": Case(PORTS + "version_policy { specific { versions: [1, 2] } }", "remove it", put(", 2", "")),
    "file_name": Case(PORTS + 'backend: "python"\n', r"or set (.+)", put("max_", "{} max_"), {"1/a.py": ECHO.encode()}),
    "batch_input": surplus(BATCH_INPUT),
    "unstacked": code(ECHO, r"or write (\w+)", "execute(self, requests)", "{}(self, inputs)", PORTS + BATCH_INPUT),
    # Parameters.
    "ours": misspelt("max_queue_second", "1"),
    "pythons": misspelt("FORCE_CPU_ONLY_INPUT_TENSOR", "no"),
    "onnx_parameter": misspelt("intra_op_threads", "1", files=ONNX),
    "seconds": Case(PORTS + parameter("max_queue_seconds", "1s"), r"such as (.+)", put("1s")),
    # Against the model's file.
    "dims": mistake("dims: [3]", "dims: [4]", files=ONNX),
    "batch_in_dims": mistake("dims: [3]", "dims: [-1, 3]", files=ONNX),
    "data_type": mistake("data_type: TYPE_FP32", "data_type: TYPE_FP16", files=ONNX),
    "tensor": mistake('"X"', '"x"', r"choose from '(\w+)'", new='"{}"', files=ONNX),
    # Ensembles.
    "step": mistake("sound", "sounds", MEANT, PORTS + STEP, files={}),
    "step_version": mistake("model_version: -1", "model_version: 2", r"write (.+?) for", PORTS + STEP, files={}),
    # What the server itself is asked for.
    "cache": surplus("response_cache { enable: true }", "or remove response_cache"),
    "limiter": surplus('instance_group { rate_limiter { resources { name: "R" count: 1 } } }', "or remove rate_lim"),
    "histogram": mistake("despina_batch_size", "sizes", r"choose from '(\w+)'", PORTS + HISTOGRAM),
    "buckets": mistake("histogram_options { buckets: [1] }", "histogram_options { }", r"write (.+)", PORTS + HISTOGRAM),
    # Python.
    "class": code(ECHO.replace("TritonPython", "My"), r"rename MyModel to (\w+)", "MyModel"),
    "initialize": code(ECHO + "    def initialize(self): pass", r"write (.+)", "def initialize(self)"),
    "constructor": code(ECHO + "    def __init__(self, args): pass", r"write (.+)", "def __init__(self, args)"),
    "async_initialize": code(
        ECHO + "    async def initialize(self, args): pass",
        r"write (.+)",
        "async def initialize(self, args)",
        server_says=False,
    ),
    "utility": code("from triton_python_backend_utils import Tensr\n" + ECHO, MEANT, "Tensr"),
    "async_stacked": code(
        STACKED.replace("def", "async def"), r"write (.+)", "async def execute_stacked(self, inputs)"
    ),
    "stacked_stream": surplus(
        "model_transaction_policy { decoupled: true }", "remove decoupled", files=python(STACKED)
    ),
    "no_tensors": Case("# none", "declare its input and output", put("# none", PORTS)),
    "no_inputs": Case(Y, "declare each in input", put(Y, X + Y), server_says=False),
    "heir": Case(
        "# none",
        "declare its input and output",
        put("# none", PORTS),
        python(INHERITS) | {"1/base.py": b"class Base:\n    def execute(self, requests): pass"},
    ),
    "heir_of_a_package": Case(
        "# none",
        "declare its input and output",
        put("# none", PORTS),
        python(ECHO.replace("Model:", "Model(json.JSONEncoder):")),
    ),
    # Environments.
    "old_folder": environment(lambda folder: old_venv(folder / "env"), "has Python 3.8; make it again"),
    "old_archive": environment(packed(old_venv), "has Python 3.8; make it again"),
    "bare_folder": environment(lambda folder: bare_venv(folder / "env"), "install numpy"),
    "bare_archive": environment(packed(bare_venv), "install numpy"),
    "no_interpreter": environment(lambda folder: (folder / "env").mkdir(), "name a venv"),
    "no_archive": environment(lambda folder: (folder / "env").write_text("text"), "pack the environment again"),
    "lacks_package": Case(
        ENVIRONMENT,
        r"the module '(\w+)' .* install it in the environment",
        lambda folder, module: (site_packages(folder / "env") / f"{module}.py").touch(),
        python("import own, rich\n" + ECHO),
        lambda folder: make_venv(folder / "env"),
    ),
}
# They need no advice, and must get none.
SOUND = {
    "sound": Case(PORTS, "", None),
    "stacked": Case(PORTS + BATCH_INPUT, "", None, python(STACKED)),
    "for_clients": Case(PORTS + parameter("metadata", "{'task': 'detect'}") + parameter("model", "a"), "", None, ONNX),
    "generator": Case(Y, "", None, python("class TritonPythonModel:\n    def execute(self, requests): pass")),
}


def follow_advice(case, folder, message):
    match = re.search(case.advice, message)
    assert match, (folder.name, message)
    case.follow(folder, match[match.re.groups])
