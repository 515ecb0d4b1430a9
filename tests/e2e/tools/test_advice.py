"""Following the advice of `despina check`, and of the server's warnings, mends the fault."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.e2e.tools.check_command import Checked
from tests.e2e.tools.faulty_models import CASES, ONNX, PORTS, SOUND, STEP, Case, follow_advice
from tests.support.array_calls import lines
from tests.support.installing import CHECKOUT
from tests.support.repositories import python_model

NO_GPUS = "--gpus=0"


@pytest.fixture(scope="module", autouse=True)
def without_gpus():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    root = tmp_path_factory.mktemp("faulty")
    for name, case in (CASES | SOUND).items():
        case.write(root / name)
    return root


@pytest.fixture(scope="module")
def before(faulty):
    return Checked(faulty, NO_GPUS)


def complaints(checked, model):
    return checked.of(model) + checked.of(model, "warning")


def test_check_reports_just_the_models_that_the_server_refuses_or_warns_of(faulty, before, serve):
    server = serve(faulty, "--exit-on-error=false")
    refused = {row["name"] for row in server.post("/v2/repository/index").json() if row["state"] != "READY"}
    warnings = "\n".join(line for line in server.log.splitlines() if line.startswith("W"))
    warned = {name for name in CASES | SOUND if re.search(rf"{faulty}/{name}[/:]|\[{name}:1]|model '{name}'", warnings)}
    assert refused | warned == {name for name, case in CASES.items() if case.server_says}
    assert {name for name in CASES | SOUND if complaints(before, name)} == set(CASES)
    # A missing import is only a warning: the model may find its package in ways that its text does not show.
    assert {name for name, ok in before.ok.items() if not ok} == refused - {"lacks_package"}


def test_following_the_advice_mends_every_model(faulty, before, tmp_path):
    mended = shutil.copytree(faulty, tmp_path / "mended", symlinks=True)
    for name, case in CASES.items():
        follow_advice(case, mended / name, "\n".join(complaints(before, name)).partition("\n")[0])
    after = Checked(mended, NO_GPUS, "--strict")
    assert {name: found for name in after.ok if (found := complaints(after, name))} == {}
    assert after.code == 0


def test_a_parameter_for_clients_is_left_alone(before):
    notes = before.of("for_clients", "note")
    assert len(notes) == 2 and all("where clients can read it" in note and "remove" not in note for note in notes)


def test_the_servers_flags_are_taken_into_account(faulty, before):
    (cache,) = re.findall(r"(--cache-config), such as (\S+);", before.of("cache", "warning")[0])
    (limit,) = re.findall(r"--rate-limit=\w+", before.of("limiter", "warning")[0])
    flags = ["--load-model=cache", "--load-model=limiter", "--strict", *cache, limit]
    assert Checked(faulty, *flags).code == 0


def test_what_only_a_gpu_or_the_whole_repository_would_show(tmp_path):
    accelerator = "optimization { execution_accelerators { gpu_execution_accelerator { name: 'tensort' } } }"
    Case(PORTS + "instance_group { kind: KIND_GPU }" + accelerator, "", None, ONNX).write(tmp_path / "fast")
    python_model(tmp_path, "greedy", PORTS + "instance_group { rate_limiter { resources { name: 'R' count: 2 } } }")
    python_model(tmp_path, "idle", PORTS + "instance_group { passive: true }")
    python_model(tmp_path, "depth0", PORTS)
    for depth in range(1, 34):
        Case(PORTS + STEP.replace("sound", f"depth{depth - 1}"), "", None, {}).write(tmp_path / f"depth{depth}")
    checked = Checked(tmp_path, "--rate-limit=execution_count", "--rate-limit-resource=R:1")
    assert {name for name, ok in checked.ok.items() if not ok} == {"fast", "greedy", "depth33"}
    assert "remove passive" in checked.of("idle", "warning")[0]
    assert "did you mean 'tensorrt'" in checked.of("fast")[0]
    assert "--rate-limit-resource=R:2" in checked.of("greedy")[0]
    assert "more than 32 deep" in checked.of("depth33")[0]


# Each output's max_batch_size, its config, and the shape that the model returns for B rows and N boxes. The last is
# whether that shape starts with the batch.
SHAPES = {
    "boxes": (0, "dims: [100, 4]", "N, 4", False),
    "boxes_unranked": (0, "dims: [4]", "N, 4", False),
    "scores": (0, "dims: [1]", "N,", False),
    "scalar": (0, "dims: [1]", "", False),
    "reshaped": (0, "dims: [2, 2] reshape { shape: [4] }", "N, 2", False),
    "batched_boxes": (8, "dims: [100, 4]", "B, N, 4", True),
    "batched_deeper": (8, "dims: [4]", "B, N, 4", True),
    "one_a_row": (8, "dims: [1]", "B,", True),
    "flat_rows": (8, "dims: [3, 4]", "B, N", True),
    "needless_reshape": (8, "dims: [1] reshape { shape: [] }", "B, 1", True),
    "no_batch": (8, "dims: [3]", "3,", False),
    "no_batch_boxes": (8, "dims: [100, 4]", "N, 4", False),
    "no_batch_scores": (8, "dims: [1]", "N,", False),
}
SHAPED = """
class TritonPythonModel:
    def execute(self, requests):
        sizes = [pb_utils.get_input_tensor_by_name(request, "X").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([*self.outputs(len(each), int(each.max()))]) for each in sizes]

    def outputs(self, B, N):
"""


def shaped_models(repository, cases):
    for batch in (0, 8):
        outputs = {name: case for name, case in cases.items() if case[0] == batch}
        config = f'max_batch_size: {batch} input {{ name: "X" data_type: TYPE_INT32 dims: [1] }}\n'
        source = SHAPED
        for name, (_, dims, shape, _) in outputs.items():
            config += f'output {{ name: "{name}" data_type: TYPE_FP64 {dims} }}\n'
            source += f'        yield pb_utils.Tensor("{name}", np.zeros(({shape})))\n'
        python_model(repository, f"batch{batch}", config, source)
    return repository


def detect(server, rows, boxes):
    assert server.infer("batch0", ("X", "INT32", [1], [boxes])).status == 200
    assert server.infer("batch8", ("X", "INT32", [rows, 1], [boxes] * rows)).status == 200


def follow_shape_advice(case, warning):
    batch, dims, shape, starts_with_batch = case
    fix = warning.partition("it is sent as it is. ")[2]
    if fix.startswith("If its first dimension is the batch"):
        fix = fix.split("; otherwise ")[not starts_with_batch]
    if "remove its reshape" in fix:
        dims = dims.partition(" reshape")[0]
    if new := re.search(r"set (dims: \[.*?])", fix):
        assert not dims.startswith(new[1])
        dims = re.sub(r"dims: \[.*?]", new[1], dims)
    if added := re.search(r"add (reshape .*?})", fix):
        dims += f" {added[1]}"
    if "with the batch dimension first" in fix:
        shape = f"B, {shape}"
    if returned := re.search(r"Return it with the shape (\[.*?])", fix):
        shape = returned[1]
    return batch, dims, shape, starts_with_batch


def test_the_advice_on_an_outputs_shape_holds_for_other_responses_too(serve, tmp_path):
    server = serve(shaped_models(tmp_path / "faulty", SHAPES))
    detect(server, rows=2, boxes=7)
    server.stop()
    mended = {}
    for name, case in SHAPES.items():
        (warning,) = lines(server, f"output '{name}' has the shape")
        mended[name] = follow_shape_advice(case, warning)

    server = serve(shaped_models(tmp_path / "mended", mended))
    for rows, boxes in [(2, 7), (1, 1), (3, 12)]:
        detect(server, rows, boxes)
    server.stop()
    assert lines(server, "has the shape") == []


def test_an_empty_output_that_lacks_dimensions_is_no_reason_to_change_the_config(serve, tmp_path):
    cases = {"flat": (0, "dims: [-1, 4]", "0,", False), "batched": (8, "dims: [-1, 4]", "B, 0", True)}
    server = serve(shaped_models(tmp_path / "models", cases))
    detect(server, rows=2, boxes=0)
    server.stop()
    for name, shape in ("flat", "[-1, 4]"), ("batched", "[-1, -1, 4]"):
        (warning,) = lines(server, f"output '{name}' has the shape")
        assert f"Return it with the shape {shape}" in warning


def test_the_pip_command_in_errors_adds_an_extra_to_the_installed_despina():
    source = "".join(file.read_text() for file in (CHECKOUT / "src").rglob("*.py"))
    extras = {extra for named in re.findall(r"despina\[([a-z0-9,-]+)]", source) for extra in named.split(",")}
    declared = (CHECKOUT / "pyproject.toml").read_text()
    assert extras and all(f"\n{extra} = [" in declared for extra in extras)
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", "despina[onnx]"]
    assert re.search(
        r"already satisfied: onnxruntime.*from despina\[onnx]", subprocess.check_output(command, text=True)
    )
