"""Single trials on real servers: what is measured, and each way in which a config can fail."""

import contextlib
from types import SimpleNamespace

import psutil
import pytest

from despina.core.system.gpus import Gpu
from despina.tools.analyze.records import AnalysisError, ConfigTrial, Limits, OutOfTime
from despina.tools.analyze.trials.monitor import ResourceMonitor
from despina.tools.analyze.trials.staging import StagingRepository
from despina.workers.gpus import nvml
from tests.integrations.analyze.single_trials import runner_for
from tests.support.repositories import FOREVER, python_model

TENSORS = """max_batch_size: 8
input { name: "X" data_type: TYPE_FP32 dims: [1] }
output { name: "X_OUT" data_type: TYPE_FP32 dims: [1] }
"""
# The queue delay chooses how it goes wrong.
MOODY = """
class TritonPythonModel:
    def initialize(self, args):
        self.mood = json.loads(args["model_config"]).get("dynamic_batching", {}).get("max_queue_delay_microseconds")
        if self.mood == 1:
            raise ValueError("no such weights")
        if self.mood == 2:
            time.sleep(60)
        if self.mood == 3:
            self.hoard = np.ones(400 << 20, np.uint8)
            time.sleep(60)

    def execute(self, requests):
        if self.mood == 4:
            os._exit(7)
        if self.mood == 5:
            time.sleep(60)
        if self.mood == 6:
            raise MemoryError("CUDA out of memory")
        if self.mood == 7:
            raise ValueError("bad batch")
        self.work()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("X_OUT", np.float32([[1]]))]) for _ in requests]

    def work(self):
        time.sleep(0.002)
"""
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        name = "cal" + "lee"
        calls = [pb_utils.InferenceRequest(model_name=name, inputs=each.inputs()) for each in requests]
        return [call.exec() for call in calls]
"""
STREAMER = """
class TritonPythonModel:
    def execute(self, requests):
        for sender in (request.get_response_sender() for request in requests):
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("X_OUT", np.float32([[1]]))]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@contextlib.contextmanager
def moody(folder, **options):
    python_model(folder / "models", "m", TENSORS, MOODY)
    with runner_for(folder, ["m"], **options) as bench:
        bench.results.served["m"] = bench.trial_config.sources["m"].draft.json
        yield bench


@pytest.mark.parametrize(
    ("mood", "kind", "detail", "options"),
    [
        (1, "load", "no such weights", {}),
        (3, "memory", "over twice the limit", {"limits": Limits(ram_bytes=150 << 20)}),
        (4, "crash", "exited with code 7", {}),
        (5, "hang", "no request was answered", {"request_timeout": 1}),
        (6, "memory", "CUDA out of memory", {}),
        (7, "errors", "bad batch", {}),
    ],
)
def test_a_config_that_fails_is_a_stored_result(tmp_path, mood, kind, detail, options):
    with moody(tmp_path, **options) as bench:
        if kind == "hang":  # a request's timeout follows the latencies so far
            assert not bench.run({}).failure
        failure = bench.run({"m": {"queue_delay_us": mood}}).failure
        assert (failure.kind, detail in failure.detail) == (kind, True), failure
        assert bench.store.load(fresh=False).trials[-1].failure == failure


def test_a_config_that_never_loads_has_hung(tmp_path):
    with moody(tmp_path, start_timeout=0.5) as bench:
        bench.results.trials.append(ConfigTrial("search", {}, [], start_seconds=0.01))
        assert bench.run({"m": {"queue_delay_us": 2}}).failure.kind == "hang"


@pytest.mark.parametrize("mood", [2, 5], ids=["loading", "answering"])
def test_the_end_of_the_budget_cuts_a_trial_short_and_says_nothing_of_its_config(tmp_path, mood):
    with moody(tmp_path, request_timeout=50) as bench:
        with pytest.raises(OutOfTime):
            bench.run({"m": {"queue_delay_us": mood}}, seconds=2)
        assert not bench.results.trials
        assert bench.runner.spent() < 40  # the model would take a minute


def test_requests_that_fail_from_the_start_are_blamed_on_the_inputs(tmp_path):
    python_model(tmp_path / "models", "m", TENSORS + "dynamic_batching { max_queue_delay_microseconds: 7 }", MOODY)
    with runner_for(tmp_path, ["m"]) as bench, pytest.raises(AnalysisError, match=r"(?s)bad batch.*--input-data"):
        bench.run({})


def test_a_full_queue_is_a_limit_on_the_clients_and_no_failure(tmp_path):
    python_model(
        tmp_path / "models", "m", TENSORS + "dynamic_batching { default_queue_policy { max_queue_size: 1 } }", MOODY
    )
    with runner_for(tmp_path, ["m"]) as bench:
        trial = bench.run({}, clients=16)
        assert not trial.failure and Limits().worst_ratio(trial.measurements[0]) > 1


def test_a_caller_a_stream_and_a_sequence_are_measured_together(tmp_path):
    repository = tmp_path / "models"
    python_model(repository, "caller", TENSORS, CALLER)
    python_model(repository, "callee", TENSORS)
    python_model(repository, "stream", TENSORS + "model_transaction_policy { decoupled: true }", STREAMER)
    python_model(repository, "sequence", TENSORS + f"sequence_batching {{ {FOREVER} }}")
    with runner_for(tmp_path, ["caller", "stream", "sequence"]) as bench:
        trial = bench.run({})
        assert not trial.failure
        assert all(figures.requests for figures in trial.measurements[0].models.values())
        # No text names the callee: its first call showed that it is needed, and then it is tuned too.
        assert bench.results.members == {"caller": ["caller", "callee"], "stream": ["stream"], "sequence": ["sequence"]}
        assert ("callee",) in [knob.models for knob in bench.runner.space.knobs]
        assert "the files of callee" in bench.results.setting


def test_gpu_memory_is_that_of_our_processes_or_else_the_rise_of_the_device(monkeypatch):
    """Against a stand-in for pynvml."""
    state = SimpleNamespace(used=1000, processes=[], utilization=20)
    library = SimpleNamespace(
        NVMLError=LookupError,
        nvmlDeviceGetHandleByUUID=str,
        nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(used=state.used),
        nvmlDeviceGetComputeRunningProcesses=lambda _: state.processes,
        nvmlDeviceGetUtilizationRates=lambda _: SimpleNamespace(gpu=state.utilization),
    )
    monkeypatch.setattr(nvml, "library", lambda: library)
    monitor, pid = ResourceMonitor([Gpu(0, 0, "GPU-0", "Stand-in")], None), psutil.Process().pid
    monitor.watch(pid, lambda: None)
    monitor.stop()
    state.used = 1300
    assert monitor.read()[1]["GPU-0"].memory_bytes == 300
    state.used, state.utilization = 9000, 80
    state.processes = [SimpleNamespace(pid=pid, usedGpuMemory=500), SimpleNamespace(pid=1, usedGpuMemory=7000)]
    monitor.begin_window()
    use = monitor.read()[1]["GPU-0"]
    assert (use.memory_bytes, use.utilization) == (500, 0.8)


@pytest.mark.parametrize("mark", ["pyvenv.cfg", "conda-meta"])
def test_a_model_whose_folder_is_an_environment_keeps_its_config(tmp_path, mark):
    folder = python_model(tmp_path / "models", "m", TENSORS)
    (folder / mark).touch()
    (folder / "lib").mkdir()
    before = (folder / "config.pbtxt").read_text()
    StagingRepository(tmp_path / "models", tmp_path / "stage").write_models(["m"], {"m": "# a trial's"})
    assert (folder / "config.pbtxt").read_text() == before and (tmp_path / "stage/m/lib").is_symlink()


def test_one_stray_error_does_not_rule_out_the_default(tmp_path):
    (sign := tmp_path / "fail").touch()
    fails_once = f"""
class TritonPythonModel(TritonPythonModel):
    def work(self):
        if os.path.exists('{sign}'):
            raise ValueError(os.unlink('{sign}'))
"""
    python_model(tmp_path / "models", "m", TENSORS, MOODY + fails_once)
    with runner_for(tmp_path, ["m"]) as bench:
        assert not bench.run({}).failure and not sign.exists()
