"""Models of every kind in one worker group, since importing PyTorch takes seconds."""

import json

import numpy as np
import pytest
import torch
import tritonclient.grpc

from tests.e2e.gpu.scripted_models import on, parameter, run
from tests.e2e.gpu.scripted_models import scripted as python_caller
from tests.frameworks.pytorch import modules as m
from tests.support.array_calls import (
    A_MINUTE,
    BF16,
    assert_same,
    batches,
    failure,
    infer,
    infer_together,
    lines,
    tensor,
)
from tests.support.repositories import FOREVER, write_model

pytestmark = pytest.mark.timeout(300)

GROUP = parameter("worker_group", "torch")
BATCHED = f"max_batch_size: 4 dynamic_batching {{ preferred_batch_size: 4 {A_MINUTE} }}\n"
RUNTIME = 'runtime: "model.py"\n'
LABELS = ("red", "green", "blue")
A, B = np.float32([8, 3]), np.float32([2, 1])

SOURCE = """
import torch
from torch.nn import Identity
import helper

class Block(torch.nn.Module):
    def __init__(self, width):
        super().__init__()

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)
        self.dropout = torch.nn.Dropout(0.9)

    def forward(self, first, second):
        return self.dropout(self.layer(first)) - second, helper.scale(second)
"""
SETTINGS = """
import torch

class Settings(torch.nn.Module):
    def forward(self, x):
        assert x[0] > 0, "too small"
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        return {"Y": torch.tensor([torch.get_num_threads(), *modes])}
"""
WEIGHTS = {"layer.weight": torch.tensor([[1.0, 2], [3, 4]]), "layer.bias": torch.tensor([5.0, 6])}


def floats(inputs, outputs, dims=(-1,), datatype="FP32"):
    roles = (("input", inputs), ("output", outputs))
    return "".join(tensor(role, name, datatype, list(dims)) for role, names in roles for name in names.split())


def compiled_with(**arguments):
    return parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", json.dumps(arguments).replace('"', '\\"'))


NESTED_NAMES = {
    "flat": ("INPUT__0", "INPUT__1", "INPUT__2", "OUTPUT__0", "OUTPUT__1"),
    "paths": ("ARGS[0]", "ARGS[1][y]", "KWARGS[shift]", "RESULT[logits]", "RESULT[rest][0]"),
    "keys": ("ARGS[0]", "y", "shift", "logits", "second__1"),
}


def nested_config(style, width=2, rows=(), integer="INT64", y=None):
    """`rows` comes before each shape, and `y` is another name for that input."""
    x, usual_y, shift, logits, rest = NESTED_NAMES[style]
    # Not in the model's order.
    inputs = [(shift, integer, [*rows, 1]), (y or usual_y, "FP32", [*rows, 2]), (x, "FP32", [*rows, width])]
    outputs = [(rest, integer, [*rows, 1]), (logits, "FP32", [*rows, 3])]
    return "".join([*(tensor("input", *each) for each in inputs), *(tensor("output", *each) for each in outputs)])


@pytest.fixture(scope="module")
def residual():
    return m.Residual().eval()


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory, residual, nested, package):
    repository = tmp_path_factory.mktemp("models")

    def add(name, config, files):
        return write_model(repository, name, 'backend: "pytorch"\n' + config + GROUP, files)

    images = tensor("input", "image", "FP32", [3, 8, 8]) + tensor("output", "scores", "FP32", [5]) + BATCHED
    add("scripted", images, m.scripted(residual))
    add("traced", images, m.scripted(residual, torch.ones(1, 3, 8, 8)))
    add("exported", images, m.saved(m.export(residual, torch.ones(2, 3, 8, 8))))
    detector = tensor("input", "INPUT__0", "UINT8", [3, 512, 512], "format: FORMAT_NCHW") + "max_batch_size: 0\n"
    detector += tensor("output", "OUTPUT__0", "FP32", [-1, 4]) + tensor("output", "OUTPUT__1", "INT64", [-1])
    detector += tensor("output", "OUTPUT__2", "FP32", [-1], 'label_filename: "labels.txt"')
    (add("detector", detector, m.scripted(m.Detector())) / "labels.txt").write_text("\n".join(LABELS))

    pair, doubler = m.scripted(m.Pair()), m.scripted(m.Doubler())
    add("by_name", floats("b a", "difference ratio"), pair)
    add("by_index", floats("b__1 a__0", "ratio__1 difference__0"), pair)
    add("by_order", floats("first second__0", "difference__1 ratio"), pair)
    add("crossed", floats("b c", "difference"), pair)
    add("keyed", floats("b a", "difference sum"), m.scripted(m.Keyed()))
    add("wrong_key", floats("b a", "diference"), m.scripted(m.Keyed()))
    add("defaults", floats("a", "Y") + tensor("input", "b", "FP32", [-1], "optional: true"), m.scripted(m.Defaults()))
    words = tensor("input", "words", "STRING", [1]) + tensor("output", "loud", "STRING", [1])
    add("words", words + tensor("output", "count", "INT64", [1]) + BATCHED, m.scripted(m.Words()))
    phrases = tensor("input", "words", "STRING", [-1]) + tensor("output", "Y", "STRING", [-1]) + BATCHED
    add("phrases", phrases + tensor("output", "lengths", "INT64", [-1]), m.scripted(m.Shouter()))
    add("splitter", phrases, m.scripted(m.Splitter()))
    found = tensor("output", "boxes", "INT64", [-1, 3]) + tensor("output", "scores", "FP32", [-1])
    image, detector = floats("images", "", [3, -1, -1]), m.scripted(m.ListDetector())
    add("one_image", image + found, detector)
    add("one_image_by_index", image + floats("", "OUTPUT__1"), detector)
    add("image_stack", floats("images", "", [-1, 3, -1, -1]) + floats("", "scores", [-1, -1]), detector)
    add("image_rows", image + found + BATCHED, detector)
    add("image_tensor", image + found + BATCHED, m.scripted(m.BatchDetector()))
    add("each_row", floats("X", "Y") + BATCHED, m.scripted(m.EachDoubled()))
    add("kept_rows", floats("X", "Y", [-1, 2]), m.scripted(m.PositiveRows()))
    add("each_input", floats("B__1 A__0", "A2 B2"), m.scripted(m.EachDoubled()))
    add("ranges", floats("X", "") + tensor("output", "Y", "INT64", [-1]) + BATCHED, m.scripted(m.Ranges()))
    for datatype in ("BF16", "FP16", "INT8", "BOOL"):
        add(datatype, floats("X", "Y", datatype=datatype), doubler)
    add("wrong_type", tensor("input", "X", "FP32", [-1]) + tensor("output", "Y", "INT32", [-1]), doubler)
    add("self_placed", floats("X", "Y") + on("MODEL"), doubler)
    add("in_place", floats("X", "Y"), m.scripted(m.InPlace()))
    add("in_place_pt2", floats("X", "Y"), m.saved(m.export(m.InPlace(), torch.ones(2), most=None)))
    add("counter", floats("X", "Y"), m.scripted(m.Counter()))
    python_caller(repository, "caller", GROUP)
    ids = tensor("input", "ids", "INT64", [1]) + tensor("output", "Y", "FP32", [1])
    add("lookup", ids + BATCHED, m.scripted(m.Lookup()))
    controls = """
      control_input { name: "START__2" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
      state { input_name: "STATE__1" output_name: "NEXT__1" data_type: TYPE_FP32 dims: [1]
              initial_state { data_type: TYPE_FP32 dims: [1] zero_data: true name: "zero" } }
    """
    sequence = f"max_batch_size: 2 sequence_batching {{ {FOREVER} {controls} }}"
    add("sequence", floats("X__0", "Y__0", [1]) + sequence, m.scripted(m.Accumulator()))
    program = m.export(m.Accumulator(), *[torch.ones(2, 1) for _ in range(3)])
    add("sequence_pt2", floats("X__0", "Y__0", [1]) + sequence, m.saved(program))
    ragged = tensor("input", "X", "FP32", [-1], "allow_ragged_batch: true") + tensor("output", "Y", "FP32", [1])
    ragged += """batch_input {
      kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ENDS" data_type: TYPE_INT32 source_input: "X" }
    """
    add("ragged", ragged + BATCHED, m.scripted(m.Ragged()))
    idle = parameter("ENABLE_NVFUSER", "true") + parameter("DISABLE_CUDNN", "true") + parameter("INFERENCE_MOD", "0")
    add("idle", floats("X", "Y") + idle + parameter("DISABLE_OPTIMIZED_EXECUTION", "true"), doubler)

    exported = m.saved(m.nested_program(nested))
    for kind, files in {"program": exported, **({"package": package} if package else {})}.items():
        for style in NESTED_NAMES:
            add(f"{kind}_{style}", nested_config(style) + BATCHED, files)
        add(f"{kind}_unbatched", nested_config("flat", rows=[-1]), files)
        add(f"{kind}_too_wide", nested_config("flat", width=5) + BATCHED, files)
    add("completed", "", exported)
    add("fixed_argument", "", m.saved(m.export(m.Scaled(), torch.ones(2, 2), 3, torch.ones(2, 2))))

    source = {"model.py": SOURCE, "helper.py": "def scale(x): return x * 7", **m.pickled(WEIGHTS)}
    crossed = RUNTIME + floats("X__1 X__0", "Y__1 Y__0", [2])
    add("source", crossed + BATCHED + compiled_with(backend="eager"), source)
    other = {**source, "helper.py": "def scale(x): return x * 9"}
    add("source_without_compiler", crossed + BATCHED + compiled_with(options={"cpp.cxx": ["/missing/g++"]}), other)
    add("source_script", RUNTIME + floats("b a", "Y"), pair)
    settings = RUNTIME + tensor("input", "X", "FP32", [-1]) + tensor("output", "Y", "INT64", [3])
    settings += compiled_with(disable=True)
    add("settings", settings + parameter("NUM_THREADS", "3"), {"model.py": SETTINGS})
    settings += parameter("INTRA_OP_THREAD_COUNT", "5") + parameter("INFERENCE_MODE", "false")
    add("other_settings", settings, {"model.py": SETTINGS})

    for name, (config, files, _) in faults(pair, exported, source).items():
        add(name, config, files)
    return serve_for_module(repository, "--exit-on-error=false")


def faults(pair=None, exported=None, source=None):
    """Returns each faulty model's config, files and part of its error. With no arguments, it makes no files."""
    make = (lambda save, value: save(value)) if pair else (lambda save, value: None)
    plain = floats("a b", "Y")
    return {
        "cut_short": (plain, pair and {"model.pt": pair["model.pt"][:500]}, "not a whole zip archive"),
        "garbled": (plain, pair and {"model.pt": b"?" * 600 + pair["model.pt"][600:]}, "cannot load"),
        "garbled_pt2": (
            plain,
            pair and {"model.pt2": exported["model.pt2"].replace(b"graph", b"grape")},
            "cannot load",
        ),
        "state_dict": (plain, make(m.pickled, WEIGHTS), "written by torch.save"),
        "undeclared": ("", pair, "declare them"),
        "too_few": (floats("a", "Y"), pair, "no input for 'b'"),
        "too_many": (floats("a b c", "Y"), pair, "input 'c' would be argument 2"),
        "same_index": (floats("a__0 b__0", "Y"), pair, "are both argument 0"),
        "no_result": (floats("a b", "Y__2"), pair, "no output 'Y__2'; choose from 'OUTPUT__0', 'OUTPUT__1'"),
        "no_strings": (floats("X", "Y"), make(m.scripted, m.Words()), "write data_type: TYPE_STRING"),
        "no_default": (floats("a", "Y") + tensor("input", "b", "FP32", [1], "optional: true"), pair, "no default"),
        "no_path": (nested_config("paths", y="ARGS[1][z]") + BATCHED, exported, "'ARGS[1][y]'"),
        "other_type": (nested_config("flat", integer="INT32") + BATCHED, exported, "TYPE_INT64"),
        "large_batch": (nested_config("flat") + "max_batch_size: 9\n", exported, "allows only 8"),
        "bad_switch": (plain + parameter("INFERENCE_MODE", "maybe"), pair, "must be true or false"),
        "bad_compile": (RUNTIME + plain + compiled_with(speed=1), source, "torch.compile refuses"),
        "no_class": (RUNTIME + plain, {"model.py": "import torch"}, "no subclass of torch.nn.Module"),
        "other_weights": (RUNTIME + plain, pair and {**source, **m.pickled({})}, "Missing key"),
    }


def close(actual, expected):
    np.testing.assert_allclose(actual, expected.detach().numpy(), atol=1e-5, strict=True)


@pytest.mark.parametrize("model", ["scripted", "traced", "exported"])
def test_a_batch_gives_what_pytorch_does(server, residual, model):
    images = [torch.randn(rows, 3, 8, 8) for rows in (1, 2, 1)]
    answers = infer_together(server, model, [{"image": image.numpy()} for image in images])
    for answer, image in zip(answers, images, strict=True):
        close(answer["scores"], residual(image))
    assert batches(server, model) == {4: 1}


@pytest.mark.parametrize("objects", [0, 1, 3])
def test_a_detector_returns_as_many_boxes_as_it_finds(server, protocol, objects):
    image = np.zeros((3, 512, 512), np.uint8)
    for colour in range(objects):
        image[colour, :64, 128 * colour : 128 * colour + 64] = 200 + colour
    expected = m.Detector()(torch.from_numpy(image))
    assert len(expected[0]) == objects
    answer = infer(server, "detector", {"INPUT__0": image}, protocol)
    assert_same(answer, {f"OUTPUT__{at}": value.numpy() for at, value in enumerate(expected)})


def test_a_detectors_scores_come_with_their_labels(server):
    image = np.zeros((3, 512, 512), np.uint8)
    image[0, :64, :64], image[1, :64, 64:128] = 200, 255
    given = tritonclient.grpc.InferInput("INPUT__0", image.shape, "UINT8").set_data_from_numpy(image)
    wanted = tritonclient.grpc.InferRequestedOutput("OUTPUT__2", class_count=2)
    classes = server.client("grpc").infer("detector", [given], outputs=[wanted]).as_numpy("OUTPUT__2")
    assert [each.split(b":")[1:] for each in classes] == [[b"1", b"green"], [b"0", b"red"]]


@pytest.mark.parametrize(
    ("model", "inputs", "expected"),
    [
        ("by_name", {"a": A, "b": B}, {"difference": A - B, "ratio": A / B}),
        ("by_index", {"a__0": A, "b__1": B}, {"difference__0": A - B, "ratio__1": A / B}),
        ("by_order", {"first": A, "second__0": B}, {"difference__1": A - B, "ratio": A / B}),
        ("crossed", {"b": A, "c": B}, {"difference": A - B}),
        ("keyed", {"a": A, "b": B}, {"difference": A - B, "sum": A + B}),
        ("defaults", {"a": A}, {"Y": A * 3}),
        ("defaults", {"a": A, "b": B}, {"Y": A * 3 + B}),
        ("self_placed", {"X": A}, {"Y": A * 2}),
        ("idle", {"X": A}, {"Y": A * 2}),
        ("source_script", {"b": A, "a": B}, {"Y": A - B}),
        ("fixed_argument", {"INPUT__0": A[None], "INPUT__1": B[None]}, {"OUTPUT__0": (A * 3 - B)[None]}),
    ],
)
def test_names_find_their_arguments_and_results(server, model, inputs, expected):
    assert_same(infer(server, model, inputs), expected)


@pytest.mark.parametrize(("model", "dtype"), [("BF16", BF16), ("FP16", "f2"), ("INT8", "i1"), ("BOOL", "?")])
@pytest.mark.parametrize("size", [0, 3, 100_000])
def test_datatypes_of_any_size(server, model, dtype, size):
    x = (np.arange(size) % 7).astype(dtype)
    assert_same(infer(server, model, {"X": x}), {"Y": x + x})


def test_strings_are_batched_and_one_that_is_no_text_fails_alone(server):
    texts = [[["a b"], ["née".encode()]], [[b"\xff"]], [["c d e"]]]
    first, bad, last = infer_together(server, "words", [{"words": np.array(text, object)} for text in texts])
    assert_same(first, {"loud": np.array([[b"a b!"], ["née!".encode()]], object), "count": np.int64([[2], [1]])})
    assert last["count"].tolist() == [[3]]
    assert "must be UTF-8" in bad.message() and bad.status() == "StatusCode.INVALID_ARGUMENT"


def texts(rows):
    return np.array([[word.encode() for word in row] for row in rows], object)


def test_rows_of_several_strings_come_back_as_rows_and_share_a_batch(server):
    requests = [[["a", "bb", "c"]], [["d", "e", "fff"], ["", "h", "i"], ["j", "k", "l"]]]
    answers = infer_together(server, "phrases", [{"words": texts(rows)} for rows in requests])
    for rows, answer in zip(requests, answers, strict=True):
        assert_same(answer, {"Y": texts(np.char.add(rows, "!")), "lengths": np.int64(np.char.str_len(rows))})
    assert batches(server, "phrases") == {4: 1}
    assert not lines(server, "phrases", "never split")


def test_no_request_gets_the_words_of_another(server):
    for _ in range(4):  # more than are checked
        answers = infer_together(server, "splitter", [{"words": texts([[word]])} for word in "abcd"])
        assert [answer["Y"].tolist() for answer in answers] == [[[b"a"]], [[b"b"]], [[b"c"]], [[b"d"]]]
    answers = infer_together(server, "splitter", [{"words": texts([[text]])} for text in ("", "x y", "c", "d")])
    assert [answer["Y"].tolist() for answer in answers] == [[[]], [[b"x", b"y"]], [[b"c"]], [[b"d"]]]


def image_with(*scores):
    image = np.zeros((3, 2, 4), np.float32)
    image[1, 0, : len(scores)] = scores
    return image


def test_an_unbatched_image_is_a_list_of_one_and_a_stack_is_a_list_of_its_images(server):
    image = image_with(5, 6)
    assert_same(infer(server, "one_image", {"images": image}), {"boxes": np.argwhere(image), "scores": image[1, 0, :2]})
    assert_same(infer(server, "one_image_by_index", {"images": image}), {"OUTPUT__1": np.float32([5, 6])})
    stack = np.stack([image, image_with(7)])
    assert_same(infer(server, "image_stack", {"images": stack}), {"scores": np.float32([[5, 6], [7, 0]])})


@pytest.mark.parametrize("model", ["image_rows", "image_tensor"])
def test_detections_have_a_row_for_each_image_and_are_padded_only_within_a_request(server, model):
    requests = [[image_with(1, 2, 3)], [image_with(4), image_with(5, 6)], [image_with()]]
    three, two, none = infer_together(server, model, [{"images": np.stack(each)} for each in requests])
    assert three["scores"].tolist() == [[1, 2, 3]]
    boxes = np.int64([[[1, 0, 0], [0, 0, 0]], [[1, 0, 0], [1, 0, 1]]])
    assert_same(two, {"boxes": boxes, "scores": np.float32([[4, 0], [5, 6]])})
    assert (none["boxes"].shape, none["scores"].shape) == ((1, 0, 3), (1, 0))


def test_a_list_holds_the_rows_of_a_batch_or_else_all_inputs(server):
    rows = [np.float32([A]), np.float32([B, A, B])]
    for x, answer in zip(rows, infer_together(server, "each_row", [{"X": x} for x in rows]), strict=True):
        assert_same(answer, {"Y": 2 * x})
    assert batches(server, "each_row") == {4: 1}
    assert_same(infer(server, "each_input", {"A__0": A, "B__1": B[:1]}), {"A2": 2 * A, "B2": 2 * B[:1]})


def test_an_empty_list_of_tensors_is_an_output_without_rows(server):
    for x in np.float32([A, -B, B]), np.float32([-A]):
        assert_same(infer(server, "kept_rows", {"X": x}), {"Y": x[x[:, 0] > 0]})


def test_a_request_is_not_padded_to_the_length_of_another(server):
    answers = infer_together(server, "ranges", [{"X": np.float32([[value]])} for value in (0, 2, 1, 0)])
    assert [answer["Y"].tolist() for answer in answers] == [[[1]], [[0, 0, 1]], [[0, 1]], [[1]]]


def test_a_bad_index_fails_only_its_request(server):
    answers = infer_together(server, "lookup", [{"ids": np.int64([[id]])} for id in (0, 9, 2, 3)])
    assert [isinstance(answer, dict) for answer in answers] == [True, False, True, True]
    assert answers[1].status() == "StatusCode.INVALID_ARGUMENT"
    assert answers[1].message().endswith("in PyTorch: RuntimeError: index out of range in self")


@pytest.mark.parametrize("model", ["sequence", "sequence_pt2"])
def test_controls_and_state_go_by_their_indexes(server, model):
    def step(id, value, **flags):
        return infer(server, model, {"X__0": np.float32([[value]])}, sequence_id=id, **flags)["Y__0"].item()

    assert [step(1, 1, sequence_start=True), step(2, 5, sequence_start=True)] == [10, 50]
    assert [step(1, 2, sequence_end=True), step(2, 1, sequence_end=True)] == [30, 60]


def test_a_batch_input_follows_the_declared_ones(server):
    answers = infer_together(server, "ragged", [{"X": np.ones((1, size), "f4")} for size in (3, 1, 2, 5)])
    assert [answer["Y"].item() for answer in answers] == [3, 1, 2, 5]


@pytest.mark.parametrize("model", ["in_place", "in_place_pt2"])
def test_a_model_that_writes_to_its_input_leaves_the_callers_array_alone(server, model):
    code = f"""
    x = np.arange(100_000, dtype="f4")
    y = output(request("{model}", pb_utils.Tensor("X", x[::-1])).exec()).as_numpy()
    z = output(request("{model}", pb_utils.Tensor("X", x)).exec()).as_numpy()
    return x[3].item(), y[-4].item(), z[3].item()
    """
    assert run(server, "caller", code) == [3, 6, 6]


def test_an_output_that_is_a_buffer_outlasts_the_next_run(server):
    code = """
    tensors = [pb_utils.Tensor("X", np.float32([value])) for value in (1, 2)]
    return [each.item() for each in [output(request("counter", tensor).exec()).as_numpy() for tensor in tensors]]
    """
    assert run(server, "caller", code) == [1, 2]


@pytest.fixture(params=["program", "package"])
def pt2(request, package):
    if request.param == "package" and not package:
        pytest.skip("AOTInductor needs a C++ compiler")
    return request.param


@pytest.mark.parametrize("style", NESTED_NAMES)
def test_a_pt2_takes_flat_names_paths_and_keys(server, nested, pt2, style):
    names = NESTED_NAMES[style]
    requests = [(torch.randn(rows, 2), torch.randn(rows, 2), torch.arange(rows)[:, None]) for rows in (1, 3)]
    given = [{name: value.numpy() for name, value in zip(names, each, strict=False)} for each in requests]
    for answer, (x, y, shift) in zip(infer_together(server, f"{pt2}_{style}", given), requests, strict=True):
        expected = nested(x, {"y": y}, shift=shift)
        close(answer[names[3]], expected["logits"])
        close(answer[names[4]], expected["rest"][0])


def test_a_pt2_runs_only_the_sizes_that_it_was_made_for(server, pt2):
    def send(rows):
        inputs = [(f"INPUT__{at}", "FP32", [rows, 2], [0] * rows * 2) for at in (0, 1)]
        return server.infer(f"{pt2}_unbatched", *inputs, ("INPUT__2", "INT64", [rows, 1], [0] * rows)).status

    assert [send(1), send(8), send(9)] == [200, 200, 400]
    assert "write dims: [2]" in failure(server, f"{pt2}_too_wide")


def test_an_exported_program_completes_its_config(server):
    config = server.get("/v2/models/completed/config").json()
    assert config["max_batch_size"] == 8 and "dynamic_batching" in config
    assert [(each["name"], each["data_type"], each["dims"]) for each in config["input"][1:] + config["output"][:1]] == [
        ("INPUT__1", "TYPE_FP32", [2]),
        ("INPUT__2", "TYPE_INT64", [1]),
        ("OUTPUT__0", "TYPE_FP32", [3]),
    ]


@pytest.mark.parametrize(("model", "scale"), [("source", 7), ("source_without_compiler", 9)])
def test_a_model_py_has_its_weights_its_own_helper_and_the_configs_order(server, model, scale):
    for _ in range(2):
        for answer in infer_together(server, model, [{"X__1": np.stack([A, A]), "X__0": np.stack([B, B])}] * 2):
            assert answer["Y__1"].tolist() == [[17, 41]] * 2 and answer["Y__0"].tolist() == [[2 * scale, scale]] * 2
    assert len(lines(server, f"{model}:1", "runs uncompiled")) == (model != "source")


def test_threads_and_inference_mode_are_each_models_own(server):
    assert infer(server, "settings", {"X": A})["Y"].tolist() == [3, 1, 0]
    assert infer(server, "other_settings", {"X": A})["Y"].tolist() == [5, 0, 0]


def test_a_failed_run_says_why(server):
    def error(model, *names):
        return server.infer(model, *[(name, "FP32", [1], [0]) for name in names]).error

    assert "too small (AssertionError in model.py, line 6)" in error("settings", "X")
    assert "write data_type: TYPE_FP32" in error("wrong_type", "X")
    assert "did you mean 'difference'" in error("wrong_key", "a", "b")


def test_what_is_likely_a_mistake_gets_one_warning(server):
    for parts in (
        ("idle:1", "'ENABLE_NVFUSER' has no effect"),
        ("idle:1", "'DISABLE_CUDNN' has no effect on the CPU"),
        ("idle:1", "did you mean 'INFERENCE_MODE'"),
        ("input 'b' is passed as the argument 'a'", "crossed:1"),
    ):
        assert len(lines(server, *parts)) == 1, parts
    assert not lines(server, "DISABLE_OPTIMIZED_EXECUTION") and not lines(server, "not writable")


@pytest.mark.parametrize("model", faults())
def test_a_bad_file_or_config_fails_its_own_model(server, model):
    assert faults()[model][2] in failure(server, model)
