"""The rows of the report and their targets. A new comparison starts here."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from bench.clients.loads import BenchLoad, RepeatedLoad, TritonClientLoad, VariedLoad
from bench.clients.protocols import GRPC, HTTP_BINARY, HTTP_JSON, SSE, InferProtocol
from bench.errors import BenchError
from bench.features import batches, busy_host
from bench.features.embedded import CallInterface
from bench.features.io_workers import CLIENTS, LoopCeiling
from bench.features.perf_agreement import CASES, TOLERANCE, PerfCase
from bench.figures import Figure, Ratio
from bench.frameworks.llm import Scenario
from bench.frameworks.models import FRAMEWORK_MODELS, FrameworkModel
from bench.growth.rows import GROWTH_ROWS, GrowthRow
from bench.llm_servers.comparison import LlmComparison, Weights
from bench.llm_servers.workloads import MIXED, ONE_STREAM, SECOND_TURN, Workload
from bench.many_models.rows import MANY_MODELS_ROWS, ManyModelsRow
from bench.models import CHAIN, FEATURES, HOPS, IMAGE, MLP, TEXT, TINY, TOKEN_IDS, TOKENS, WIDE, BenchModel
from bench.overload.rows import OVERLOAD_ROWS, OverloadRow
from bench.peers.comparison import PEER_COMPARISONS, PeerComparison
from bench.serving.servers import (
    BARE,
    BASELINE,
    LLAMA_CPP,
    ONE_INSTANCE,
    ONE_LOOP,
    PEER,
    REFERENCE,
    RELEASE,
    SUBJECT,
    ServerSpec,
    with_api_key,
    with_interpreted_build,
)

COMMON_MODELS = (TINY, IMAGE)  # every server loads these; time to ready and memory are compared on them


@dataclass(frozen=True)
class BenchRow:
    """A line of the report: one figure, compared between Despina and a baseline. Each subclass runs in its own way."""

    name: str
    label: str
    figure: Figure
    target: float | None  # bounds Despina's figure over the baseline's: a floor if higher is better, else a ceiling
    baseline: ClassVar[str] = BASELINE

    def is_met(self, ratio: Ratio, target: float) -> bool:
        return ratio.meets(target, self.figure)


class LaunchMode(Enum):
    """How Despina is started for a row. Triton is started the same way for all."""

    DEFAULT = auto()
    WITH_API_KEY = auto()
    INTERPRETED = auto()

    def apply(self, server: ServerSpec) -> ServerSpec:
        if server.name != SUBJECT or self is LaunchMode.DEFAULT:
            return server
        return with_api_key(server) if self is LaunchMode.WITH_API_KEY else with_interpreted_build(server)


@dataclass(frozen=True)
class LoadRow(BenchRow):
    """A row that puts the same load on Despina and on Triton."""

    model: BenchModel
    load: BenchLoad
    stand_in: BenchModel | None = None
    callees: tuple[BenchModel, ...] = ()
    worker_group: bool = False
    launch: LaunchMode = LaunchMode.DEFAULT

    @property
    def is_on_common_server(self) -> bool:
        return self.model in COMMON_MODELS and self.launch is LaunchMode.DEFAULT

    def model_for(self, server: ServerSpec) -> BenchModel:
        """Returns the row's model, or its stand-in if the server lacks the model's backend."""
        return self.stand_in if self.stand_in and self.model.backend not in server.backends else self.model


@dataclass(frozen=True)
class T5Row(BenchRow):
    """A row that times served T5 against the same loop on bare ONNX Runtime: our Triton has no ONNX backend."""

    model_name: str
    worker_group: bool = False
    baseline: ClassVar[str] = BARE


@dataclass(frozen=True)
class FrameworkRow(BenchRow):
    """A row that compares a served model's throughput with its bare framework's."""

    model: FrameworkModel
    baseline: ClassVar[str] = BARE


@dataclass(frozen=True)
class EmbedderRow(BenchRow):
    """A row that compares an embedder that `--hub` serves with sentence-transformers' `encode`."""

    baseline: ClassVar[str] = BARE


@dataclass(frozen=True)
class InstancesRow(BenchRow):
    """A row that compares the memory of several instances with that of one."""

    model: FrameworkModel
    instances: int
    baseline: ClassVar[str] = ONE_INSTANCE


@dataclass(frozen=True)
class EmbeddedRow(BenchRow):
    """A row that compares the time that two interfaces add to a call."""

    interface: CallInterface
    reference: CallInterface
    baseline: ClassVar[str] = REFERENCE


@dataclass(frozen=True)
class RayRow(BenchRow):
    """A row that compares the latency through Ray Serve with a plain server's."""

    load: TritonClientLoad
    baseline: ClassVar[str] = REFERENCE


@dataclass(frozen=True)
class LlmRow(BenchRow):
    """A row that compares a served language model with transformers' `generate`."""

    scenario: Scenario
    baseline: ClassVar[str] = BARE


@dataclass(frozen=True)
class LlamaCppRow(BenchRow):
    """A row that compares a served language model with llama.cpp's server."""

    comparison: LlmComparison
    baseline: ClassVar[str] = LLAMA_CPP


@dataclass(frozen=True)
class LlmReleaseRow(BenchRow):
    """A row that compares a served language model with the same on an earlier Despina."""

    comparison: LlmComparison
    baseline: ClassVar[str] = RELEASE


@dataclass(frozen=True)
class CeilingRow(BenchRow):
    """A row that compares Despina with and without I/O workers."""

    ceiling: LoopCeiling
    baseline: ClassVar[str] = ONE_LOOP


@dataclass(frozen=True)
class PollingRow(BenchRow):
    """A row that compares Despina with and without busy polling."""

    load_row: LoadRow
    baseline: ClassVar[str] = REFERENCE


@dataclass(frozen=True)
class HostRow(BenchRow):
    """A row that compares Despina's handling of a thread pool with the library's default."""

    model: BenchModel
    is_busy: bool
    baseline: ClassVar[str] = REFERENCE


@dataclass(frozen=True)
class CompiledRow(BenchRow):
    """A row that compares a compiled backend with `tiny`, which does the same in Python."""

    load: VariedLoad
    baseline: ClassVar[str] = REFERENCE


@dataclass(frozen=True)
class BatchesRow(BenchRow):
    """A row that compares two setups of a model, for what padding, splitting or concurrent batches gain."""

    setups: batches.SetupPair
    baseline: ClassVar[str] = REFERENCE


@dataclass(frozen=True)
class PeerRow(BenchRow):
    """A row that compares Despina with Mosec, LitServe or MLServer."""

    comparison: PeerComparison
    baseline: ClassVar[str] = PEER


@dataclass(frozen=True)
class PerfRow(BenchRow):
    """A row that compares `despina perf` with perf_analyzer. Its target is how far the ratio may be from 1."""

    case: PerfCase
    baseline: ClassVar[str] = REFERENCE

    def is_met(self, ratio: Ratio, target: float) -> bool:
        return abs(ratio.median - 1) <= target


AnyRow = BenchRow | OverloadRow | GrowthRow | ManyModelsRow
OPTIONAL = "peers"  # a row with this word in its name runs only if a selector has the word too


def _peer_row(comparison: PeerComparison) -> PeerRow:
    protocol = "gRPC" if comparison.protocol is GRPC else "HTTP"
    name = f"{OPTIONAL}-{comparison.peer.name}-{protocol.lower()}-{comparison.clients}"
    label = f"{comparison.peer.label}, {protocol}, {comparison.clients} client{'s' if comparison.clients > 1 else ''}"
    return PeerRow(name, label, Figure.THROUGHPUT, None, comparison)


def _ceiling_row(name: str, label: str, ceiling: LoopCeiling) -> CeilingRow:
    label = f"{label}, {CLIENTS} clients"
    return CeilingRow(f"ceiling-{name}", label, Figure.THROUGHPUT, None, ceiling)


def _batches_row(name: str, label: str, target: float, setups: batches.SetupPair) -> BatchesRow:
    label = f"{label}, {setups.clients} client{'s' if setups.clients > 1 else ''}"
    return BatchesRow(f"batches-{name}", label, setups.figure, target, setups)


def _padding_row(name: str, shortest: int, longest: int, target: float) -> BatchesRow:
    label = f"MiniLM with `pad_inputs`, {shortest} to {longest} tokens"
    return _batches_row(f"padding-{name}", label, target, batches.padding(shortest, longest))


def _perf_row(case: PerfCase, figure: Figure) -> PerfRow:
    name = f"perf-{case.milliseconds}ms-{case.protocol}-c{case.concurrency}-{figure.name.lower()}"
    protocol = "gRPC" if case.protocol == "grpc" else "HTTP"
    label = f"`despina perf`, {case.milliseconds} ms, {protocol}, concurrency {case.concurrency}: {figure.name.lower()}"
    return PerfRow(name, label, figure, TOLERANCE, case)


def _llm_row(scenario: Scenario, figure: Figure, target: float | None) -> LlmRow:
    return LlmRow(f"llm-{scenario.name.lower()}", f"SmolLM2-135M, {scenario.value}", figure, target, scenario)


def _llama_cpp_row(name: str, workload: Workload, ours: Weights, theirs: str, target: float | None) -> LlamaCppRow:
    label = f"SmolLM2-135M, {workload.label}, {ours.value} against {theirs}"
    return LlamaCppRow(f"llm-llamacpp-{name}", label, workload.figure, target, LlmComparison(workload, ours, theirs))


def _embedded_row(name: str, interface: CallInterface, reference: CallInterface, target: float | None) -> EmbeddedRow:
    return EmbeddedRow(
        f"embedded-{name}", f"{interface.value}, against {reference.value}", Figure.ADDED, target, interface, reference
    )


_PROTOCOL_LABELS: dict[InferProtocol, str] = {
    HTTP_JSON: "HTTP JSON",
    HTTP_BINARY: "HTTP binary",
    GRPC: "gRPC",
    SSE: "SSE",
}


def _varied_row(
    name: str,
    subject: str,
    model: BenchModel,
    load: VariedLoad,
    target: float | None,
    launch: LaunchMode = LaunchMode.DEFAULT,
) -> LoadRow:
    """Returns a row such as `tiny-http-json-32`, labelled "`tiny`, HTTP JSON, 32 clients"."""
    protocol = _PROTOCOL_LABELS[load.protocol]
    name = f"{name}-{protocol.lower().replace(' ', '-')}-{load.clients}"
    label = f"{subject}, {protocol}, {load.clients} client{'s' if load.clients > 1 else ''}"
    return LoadRow(name, label, Figure.THROUGHPUT, target, model, load, launch=launch)


def _tiny_row(load: VariedLoad, target: float) -> LoadRow:
    return _varied_row("tiny", "`tiny`", TINY, load, target)


def _features_row(protocol: InferProtocol, target: float) -> LoadRow:
    return _varied_row("features", "`features` (8 inputs, 1 to 32 rows)", FEATURES, VariedLoad(protocol, 32), target)


def _api_key_row(protocol: InferProtocol) -> LoadRow:
    load = VariedLoad(protocol, 32, with_api_key=True)
    return _varied_row("apikey", "`tiny`, an API key and ten headers", TINY, load, 2.5, LaunchMode.WITH_API_KEY)


def _parameters_row(protocol: InferProtocol) -> LoadRow:
    load = VariedLoad(protocol, 32, with_parameters=True)
    return _varied_row("parameters", "`tiny`, a `sequence_id` and a parameter", TINY, load, None)


def _shapes_row(protocol: InferProtocol) -> LoadRow:
    return _varied_row("shapes", "`token_ids` (1 to 512 ids)", TOKEN_IDS, VariedLoad(protocol, 32), None)


def _interpreted_row(protocol: InferProtocol) -> LoadRow:
    return _varied_row(
        "interpreted", "`tiny`, interpreted", TINY, VariedLoad(protocol, 32), 1.7, LaunchMode.INTERPRETED
    )


def _tritonclient_row(name: str, label: str, load: BenchLoad) -> LoadRow:
    label = f"`tiny`, {label}, one tritonclient"
    return LoadRow(f"tritonclient-{name}", label, Figure.LATENCY, None, TINY, load)


def _image_row(name: str, label: str, target: float, load: BenchLoad) -> LoadRow:
    return LoadRow(f"image-{name}", f"`image` (768 KiB), {label}", Figure.CPU, target, IMAGE, load)


def _mlp_row(name: str, label: str, load: BenchLoad) -> LoadRow:
    label = f"`mlp` (ONNX) against Triton's `tiny`, {label}"
    return LoadRow(f"mlp-{name}", label, Figure.THROUGHPUT, 2, MLP, load, stand_in=TINY)


def _calls_tiny_row(
    name: str, label: str, target: float, model: BenchModel, clients: int, grouped: bool = False
) -> LoadRow:
    load = VariedLoad(HTTP_BINARY, clients)
    return LoadRow(name, label, Figure.THROUGHPUT, target, model, load, callees=(TINY,), worker_group=grouped)


def _t5_row(name: str, label: str, target: float, model_name: str, grouped: bool = False) -> T5Row:
    return T5Row(f"t5-{name}", f"`t5`, {label}", Figure.TIME_PER_PROMPT, target, model_name, grouped)


def _framework_row(model: FrameworkModel) -> FrameworkRow:
    label = f"{model.label} on {model.framework.label}, batches of {model.batch_size}"
    return FrameworkRow(f"frameworks-{model.name}-speed", label, Figure.THROUGHPUT, 0.9, model)


def _instances_row(model: FrameworkModel) -> InstancesRow:
    label = f"{model.label} on {model.framework.label}, PSS with 4 instances"
    # Three more copies of the weights would exceed this bound on every framework.
    return InstancesRow(f"frameworks-{model.name}-instances", label, Figure.MEMORY, 1.5, model, 4)


READY = BenchRow("ready", "Time from exec to ready", Figure.TIME_TO_READY, 1)
MEMORY_IDLE = BenchRow("memory-idle", "PSS of the process tree, idle", Figure.MEMORY, 1)
MEMORY_LOADED = BenchRow("memory-loaded", "PSS of the process tree, after the load", Figure.MEMORY, 1)

_ONE_CLIENT = _tiny_row(VariedLoad(HTTP_JSON, clients=1), 2)
_HOPS = _calls_tiny_row("hops-apart-1", "`hops` (20 BLS calls), HTTP binary, 1 client", 2.5, HOPS, clients=1)
_JSON_AND_GRPC: tuple[InferProtocol, ...] = (HTTP_JSON, GRPC)

ROWS: tuple[AnyRow, ...] = (
    _ONE_CLIENT,
    _tiny_row(VariedLoad(GRPC, clients=1), 2),
    *(_tiny_row(VariedLoad(protocol, clients=32), 3) for protocol in (HTTP_JSON, HTTP_BINARY, GRPC)),
    *(_varied_row("text", "`text`", TEXT, VariedLoad(protocol, clients=32), 3) for protocol in _JSON_AND_GRPC),
    _features_row(HTTP_JSON, 2.5),
    _features_row(GRPC, 4),
    *map(_api_key_row, _JSON_AND_GRPC),
    *map(_parameters_row, _JSON_AND_GRPC),
    *map(_shapes_row, _JSON_AND_GRPC),
    *map(_interpreted_row, _JSON_AND_GRPC),
    _tritonclient_row("http", "HTTP binary", TritonClientLoad("http")),
    _tritonclient_row("grpc", "gRPC", TritonClientLoad("grpc")),
    _image_row("http-binary-4", "HTTP binary, 4 clients", 1 / 3, RepeatedLoad(HTTP_BINARY, clients=4)),
    _image_row("grpc-4", "gRPC, 4 clients", 1 / 2, RepeatedLoad(GRPC, clients=4)),
    _mlp_row("http-binary-32", "HTTP binary, 32 clients", VariedLoad(HTTP_BINARY, clients=32)),
    _mlp_row("grpc-32", "gRPC, 32 clients", VariedLoad(GRPC, clients=32)),
    _HOPS,
    _calls_tiny_row(
        "hops-group-1", "`hops` in one `worker_group`, HTTP binary, 1 client", 8, HOPS, clients=1, grouped=True
    ),
    _calls_tiny_row("chain-32", "`chain` (an ensemble of 3 steps), HTTP binary, 32 clients", 4, CHAIN, clients=32),
    _varied_row("tokens", "`tokens` (256 a request)", TOKENS, VariedLoad(SSE, clients=4), 9),
    READY,
    MEMORY_IDLE,
    MEMORY_LOADED,
    _t5_row("apart", "repository unchanged", 1.06, "t5"),
    _t5_row("group", "in one `worker_group`", 1.03, "t5", grouped=True),
    _t5_row("dlpack", "torch tensors by DLPack, a log line a tensor", 1.12, "t5_dlpack"),
    _embedded_row("predict", CallInterface.PREDICT, CallInterface.TRITONCLIENT, 1 / 2),
    _embedded_row("infer", CallInterface.INFER, CallInterface.TRITONCLIENT, 1 / 2),
    _embedded_row("loadgen", CallInterface.PREDICT, CallInterface.LOADGEN, None),
    _embedded_row("c", CallInterface.C, CallInterface.PREDICT, 1.5),
    RayRow("ray-http", "`tiny` through Ray Serve, HTTP binary", Figure.LATENCY, None, TritonClientLoad("http")),
    RayRow("ray-grpc", "`tiny` through Ray Serve, gRPC", Figure.LATENCY, None, TritonClientLoad("grpc")),
    _llm_row(Scenario.MANY, Figure.TOKENS, 3),
    _llm_row(Scenario.ONE, Figure.TOKENS, 0.95),
    _llm_row(Scenario.LATE, Figure.FIRST_TOKEN, None),
    _llama_cpp_row("stream", ONE_STREAM, Weights.INT8, "Q8_0", 0.95),
    _llama_cpp_row("mixed", MIXED, Weights.INT8, "Q8_0", 1.5),
    _llama_cpp_row("chat", SECOND_TURN, Weights.INT8, "Q8_0", 1),
    _llama_cpp_row("gguf", ONE_STREAM, Weights.GGUF, "Q8_0", None),
    _llama_cpp_row("f16", ONE_STREAM, Weights.UNQUANTISED, "F16", None),
    LlmReleaseRow(
        "llm-release",
        "SmolLM2-135M, one stream, unquantised",
        Figure.TOKENS,
        1.5,
        LlmComparison(ONE_STREAM, Weights.UNQUANTISED),
    ),
    *(_perf_row(case, figure) for case in CASES for figure in (Figure.THROUGHPUT, Figure.LATENCY)),
    *map(_framework_row, FRAMEWORK_MODELS),
    EmbedderRow("hub-embeddings", "MiniLM by `--hub`, 32 clients of one sentence each", Figure.THROUGHPUT, 0.95),
    *map(_instances_row, FRAMEWORK_MODELS),
    CompiledRow("compiled-http", "`scale`, HTTP JSON, 32 clients", Figure.THROUGHPUT, 1, VariedLoad(HTTP_JSON, 32)),
    CompiledRow("compiled-grpc", "`scale`, gRPC, 32 clients", Figure.THROUGHPUT, 1, VariedLoad(GRPC, 32)),
    _padding_row("short", 4, 20, 1.3),
    _padding_row("long", 6, 60, 1.1),
    _batches_row("split", "MiniLM with `split_batches`, 4 parts on 2 instances", 0.6, batches.splitting()),
    _batches_row("concurrent", "`wrapper` (a 10 ms wait), 32 concurrent batches", 25, batches.concurrent_batches()),
    PollingRow("polling-client", _ONE_CLIENT.label, Figure.THROUGHPUT, None, _ONE_CLIENT),
    PollingRow("polling-bls", _HOPS.label, Figure.THROUGHPUT, None, _HOPS),
    *(
        HostRow(f"host{infix}-{state}", f"`{model.name}` {where}", Figure.THROUGHPUT, least, model, state == "busy")
        for infix, model in (("", busy_host.LAYERS), ("-numpy", busy_host.NUMPY_LAYERS))
        for state, where, least in (
            ("quiet", "on a quiet host", 0.95),
            ("busy", "beside a busy process for each core", 1),
        )
    ),
    _ceiling_row("http", "`tiny`, HTTP JSON", LoopCeiling(TINY, HTTP_JSON)),
    _ceiling_row("grpc", "`tiny`, gRPC", LoopCeiling(TINY, GRPC)),
    _ceiling_row("wide", "`wide` (1,024 floats each way), HTTP JSON", LoopCeiling(WIDE, HTTP_JSON)),
    *map(_peer_row, PEER_COMPARISONS),
    *OVERLOAD_ROWS,
    *GROWTH_ROWS,
    *MANY_MODELS_ROWS,
)


def select_rows(selectors: Sequence[str]) -> list[AnyRow]:
    """Returns the rows whose name has every word of some selector: `tiny-32` selects `tiny-grpc-32` among others."""
    selected: set[AnyRow] = set()
    for selector in selectors:
        matches = {row for row in ROWS if _matches(row, set(selector.split("-")))}
        if not matches:
            raise BenchError(f"no row matches {selector!r}. The rows are: {', '.join(row.name for row in ROWS)}")
        selected |= matches
    if MEMORY_LOADED in selected:
        # The figure means "after this load", so it brings the load with it.
        selected |= {row for row in ROWS if isinstance(row, LoadRow) and row.is_on_common_server}
    return [row for row in ROWS if row in selected]


def default_rows() -> list[AnyRow]:
    return [row for row in ROWS if _matches(row, set())]


def _matches(row: AnyRow, words: set[str]) -> bool:
    own_words = set(row.name.split("-"))
    return words <= own_words and (OPTIONAL in words or OPTIONAL not in own_words)
