"""The table of models in the start-up log."""

import collections
import re
from collections.abc import Iterator

from despina.core.errors import counted
from despina.engine.lifecycle.registry import ModelRegistry
from despina.engine.models.model import LoadedModel
from despina.runtime.backend import InstanceSpec

_HEADINGS = ("Model", "Version", "Backend", "Instances", "Batching", "Status")
_LONGEST_REASON = 160


def model_table(registry: ModelRegistry) -> str:
    rows = [_HEADINGS, *_table_rows(registry)]
    offered = sum(not record.versions and registry.is_offered(record) for record in registry)
    on_demand = [f"{counted(offered, 'model')} will load on demand"] * bool(offered)
    if len(rows) == 1 and on_demand:
        return on_demand[0]
    if len(rows) == 1:
        return "no models are loaded; a repository holds NAME/VERSION/FILE, such as my_model/1/model.py"
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + on_demand)


def _table_rows(registry: ModelRegistry) -> Iterator[tuple[str, ...]]:
    for record in registry:
        name = record.name
        for version, model in sorted(record.versions.items()):
            backend = model.definition.config.backend or model.definition.config.platform  # an ensemble has none
            yield name, str(version), backend, _describe_instances(model), _describe_batching(model), "READY"
        for failed, reason in record.failures.items():
            # The whole reason has been logged above, with the whole path.
            summary = re.sub(rf"^/.*?/(?={re.escape(name)}[/:])", "", reason.partition("\n")[0])
            summary = summary if len(summary) <= _LONGEST_REASON else summary[:_LONGEST_REASON] + "..."
            yield name, "-" if failed is None else str(failed), "-", "-", "-", f"UNAVAILABLE: {summary}"


def _describe_instances(model: LoadedModel) -> str:
    kinds = collections.Counter(_describe_device(instance.spec) for instance in model.whole_instances)
    return ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "none"


def _describe_device(spec: InstanceSpec) -> str:
    if spec.gpu is None:
        return spec.kind
    return f"on physical GPU {spec.gpu.index}" + f" (gpus: {spec.gpu.id})" * (spec.gpu.id != spec.gpu.index)


def _describe_batching(model: LoadedModel) -> str:
    """Describes who batches the model's requests, and up to what size."""
    limit = model.signature.max_batch_size
    if not limit:
        return "none"
    return f"dynamic, up to {limit}" if model.policy.max_rows else f"by the client, up to {limit}"
