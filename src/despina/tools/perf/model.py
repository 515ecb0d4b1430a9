"""What the server says of a model: its metadata, config and statistics. KServe promises only the first."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from despina.core import datatypes
from despina.core.config import ModelConfig
from despina.core.errors import quote
from despina.core.parameters import SHADOW_VERSION, SPLIT_BATCHES
from despina.core.tensors import TensorSpec
from despina.tools.perf.clients.base import PerfClient
from despina.tools.perf.errors import PerfError, Refused
from despina.tools.perf.options import PerfJob
from despina.tools.perf.results import ServerTime

_STAGES = ("success", "queue", "compute_input", "compute_infer", "compute_output")

StatisticsReading = Mapping[str, collections.Counter[str]]  # by model


class ModelTree(NamedTuple):
    """A model, with the models that it passes requests to."""

    name: str
    version: str
    steps: tuple["ModelTree", ...] = ()
    shadow: str = ""  # a version that gets only copies of the requests


@dataclass(frozen=True)
class TargetModel:
    """What perf needs to know of the model under test in order to make its requests."""

    tree: ModelTree
    inputs: tuple[TensorSpec, ...]  # without the batch dimension; -1 where a size is free
    optional: frozenset[str] = frozenset()
    max_batch_size: int | None = 0  # None: there is no config, and every input's first dimension is free
    is_decoupled: bool = False
    has_sequences: bool = False
    has_string_ids: bool = False
    splits: bool = False  # it takes more rows than max_batch_size


async def describe_model(client: PerfClient, job: PerfJob) -> TargetModel:
    """Fetches the metadata of the job's model, and the configs of it and its steps. Raises PerfError."""
    subject = f"{quote(job.model)} from {job.target.address}"
    try:
        metadata = await client.fetch_model_info("metadata", job.model, job.version)
    except Refused as error:
        needs_key = str(error).startswith(("HTTP 401", "UNAUTHENTICATED"))
        hint = "; set DESPINA_API_KEY to the key, or give a header with -H" if needs_key else ""
        raise Refused(f"cannot get the model {subject}: {error.problem}{hint}", error.flag_hint) from None
    configs: dict[str, ModelConfig] = {}
    try:
        tree = await _fetch_tree(client, job.model, job.version, configs)
        callees = [await _fetch_tree(client, *each.partition(":")[::2], {}) for each in job.callees]
        return _build_target_model(tree._replace(steps=(*tree.steps, *callees)), metadata, configs)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise PerfError(f"cannot understand the description of {subject}: {error!r}") from None


async def _fetch_tree(client: PerfClient, name: str, version: str, configs: dict[str, ModelConfig]) -> ModelTree:
    """Fetches a model's config and its steps' into `configs`. A model used twice appears once, as in the statistics."""
    try:
        config = ModelConfig.from_json(await client.fetch_model_info("config", name, version))
    except Refused:
        config = ModelConfig()
    configs[name] = config
    steps = []
    for step in config.steps:
        if step.model_name not in configs:
            number = step.model_version
            steps.append(await _fetch_tree(client, step.model_name, str(number) if number > 0 else "", configs))
    shadow = "" if version else config.parameters.get(SHADOW_VERSION, "").strip()
    return ModelTree(name, version, tuple(steps), shadow)


def _build_target_model(tree: ModelTree, metadata: dict[str, Any], configs: dict[str, ModelConfig]) -> TargetModel:
    config = configs[tree.name]
    inputs = [
        TensorSpec(each["name"], datatypes.BY_NAME[each["datatype"]], tuple(map(int, each.get("shape", ()))))
        for each in metadata.get("inputs") or ()
    ]
    max_batch_size: int | None = config.max_batch_size
    if not config.json and inputs and all(spec.shape[:1] == (-1,) for spec in inputs):
        max_batch_size = None
    controls = [control for each in configs.values() for entry in each.control_inputs for control in entry.control]
    return TargetModel(
        tree,
        tuple(spec if max_batch_size == 0 else spec._replace(shape=spec.shape[1:]) for spec in inputs),
        optional=frozenset(each.name for each in config.input if each.optional),
        max_batch_size=max_batch_size,
        is_decoupled=any(each.is_decoupled for each in configs.values()),
        has_sequences=any(each.has_sequences for each in configs.values()),
        has_string_ids=any(control.data_type == datatypes.BYTES.config_name for control in controls),
        splits=config.switch(SPLIT_BATCHES, False),
    )


async def read_statistics(client: PerfClient, root: ModelTree) -> StatisticsReading:
    """Fetches the counters of `root` and of every model under it. Leaves out a model that the server has none for."""
    reading = {}
    for node in _walk_tree(root):
        counts: collections.Counter[str] = collections.Counter()
        try:
            for version in (await client.fetch_model_info("statistics", node.name, node.version))["model_stats"]:
                if version.get("version") == node.shadow != "":
                    continue
                durations = version.get("inference_stats", {})
                counts.update({stage: int(durations.get(stage, {}).get("ns", 0)) for stage in _STAGES})
                counts.update(
                    requests=int(durations.get("success", {}).get("count", 0)),
                    cache_hits=int(durations.get("cache_hit", {}).get("count", 0)),
                    rows=int(version.get("inference_count", 0)),
                    executions=int(version.get("execution_count", 0)),
                )
        except (Refused, LookupError, TypeError, ValueError, AttributeError):
            continue
        reading[node.name] = counts
    return reading


def server_time(node: ModelTree, before: StatisticsReading, after: StatisticsReading) -> ServerTime | None:
    """Returns a request's mean time in each stage between two readings, or None if no request was counted."""
    if node.name not in before or node.name not in after:
        return None
    counts = after[node.name] - before[node.name]
    if not (requests := counts["requests"]):  # or the model was reloaded, and counts from zero again
        return None
    total, queue, inputs, infer, outputs = (counts[each] / requests / 1e9 for each in _STAGES)
    batch_size = counts["rows"] / counts["executions"] if counts["executions"] else None
    hits, steps = counts["cache_hits"], tuple(filter(None, (server_time(step, before, after) for step in node.steps)))
    return ServerTime(node.name, requests, batch_size, total, queue, inputs, infer, outputs, hits, steps)


def _walk_tree(node: ModelTree) -> Iterator[ModelTree]:
    yield node
    for step in node.steps:
        yield from _walk_tree(step)
