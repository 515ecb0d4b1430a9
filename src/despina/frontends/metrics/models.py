"""The metrics of each model version."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from time import monotonic_ns

from despina.engine.lifecycle.registry import ModelRegistry
from despina.engine.models.model import LoadedModel
from despina.engine.options import EngineOptions
from despina.engine.stats.buckets import BATCH_SIZE, FIRST_RESPONSE_MS, QUEUE_SECONDS, REQUEST_SECONDS
from despina.frontends.metrics.text import format_number, heading, histogram, label_text, sample

_PHASES = {
    "request": "Microseconds from arrival to response",
    "queue": "Microseconds spent waiting for an instance",
    "compute_input": "Microseconds spent preparing inputs",
    "compute_infer": "Microseconds spent in the model",
    "compute_output": "Microseconds spent copying outputs",
}
_CACHE_OUTCOMES = {
    "hit": "Microseconds spent looking up hits",
    "miss": "Microseconds spent looking up and storing misses",
}


class _VersionMetrics:
    """One model version's labels and totals. During a reload it covers the new copy and the old one that drains."""

    def __init__(self, model: LoadedModel, is_retiring: bool, namespacing: bool) -> None:
        self.model = model
        self.is_draining = is_retiring
        self.statistics = model.statistics
        self.totals = model.statistics.totals()
        self.waiting = 0
        tags = model.definition.config.metric_tags
        # Names that start with two underscores are Prometheus's own.
        self.label_map = {"_" + re.sub(r"[^A-Za-z0-9_]", "_", key).lstrip("_"): value for key, value in tags.items()}
        self.label_map |= {"model": model.name, "version": str(model.version)}
        if namespacing or model.namespace:  # an archive always has one
            self.label_map["namespace"] = model.namespace
        self.labels = label_text(self.label_map)


def model_lines(registry: ModelRegistry, options: EngineOptions) -> Iterator[str]:
    """Yields the metrics of every model version: Triton's, as far as the options turn them on, and then our own."""
    versions = list(_versions(registry, options.namespacing))
    cached = [each for each in versions if each.statistics.has_cache]
    yield from _triton_counts(versions)
    if options.metrics.counter_latencies:
        yield from _triton_durations(versions, cached)
    if options.metrics.summary_latencies:
        shares = options.metrics.summary_quantiles
        for phase, description in _PHASES.items():
            yield from _summaries(f"nv_inference_{phase}_summary_us", description, versions, phase, shares)
        for outcome, description in _CACHE_OUTCOMES.items():
            name = f"nv_cache_{outcome}_summary_per_model"
            yield from _summaries(name, description, cached, f"cache_{outcome}", shares)
    if options.metrics.histogram_latencies:
        streaming = [each for each in versions if each.model.decoupled]
        yield from _histograms(FIRST_RESPONSE_MS, "Milliseconds from arrival to the first response", streaming)
    yield from _despina_metrics(versions)
    yield from _rollout_metrics(registry, versions)


def _versions(registry: ModelRegistry, namespacing: bool) -> Iterator[_VersionMetrics]:
    """Yields every version that serves or drains, in order within each model."""
    for record in registry:
        found: dict[int, _VersionMetrics] = {}
        for model in (*record.versions.values(), *reversed(record.retiring)):
            if model.version not in found:
                found[model.version] = _VersionMetrics(model, model in record.retiring, namespacing)
            found[model.version].waiting += model.dispatcher.waiting
        yield from (found[version] for version in sorted(found))


def _triton_counts(versions: Sequence[_VersionMetrics]) -> Iterator[str]:
    """Yields Triton's counts of requests, rows and batches, and its gauges of queue length and load time."""
    counters: dict[str, tuple[str, Callable[[_VersionMetrics], float]]] = {
        "request_success": ("Requests that succeeded", lambda v: v.totals.successes),
        "count": ("Rows inferred: a request with a batch of 8 counts 8", lambda v: v.totals.rows),
        "exec_count": ("Batches executed", lambda v: v.totals.executions),
    }
    for name, (description, read) in counters.items():
        yield from _family(f"nv_inference_{name}", "counter", description, versions, read)
    name = "nv_inference_request_failure"
    yield heading(name, "counter", "Requests that failed")
    for each in versions:
        for reason, count in each.statistics.failures.items():
            yield sample(name, label_text({**each.label_map, "reason": reason.name}), count)
    name = "nv_inference_pending_request_count"
    yield from _family(name, "gauge", "Requests waiting for an instance", versions, lambda v: v.waiting)
    name = "nv_model_load_duration_secs"
    yield from _family(name, "gauge", "Seconds that the model took to load", versions, lambda v: v.model.load_seconds)


def _triton_durations(versions: Sequence[_VersionMetrics], cached: Sequence[_VersionMetrics]) -> Iterator[str]:
    """Yields Triton's counters of the time in each phase and, for the `cached` versions, those of the cache."""

    def microseconds(phase: str) -> Callable[[_VersionMetrics], float]:
        return lambda version: version.totals.ns[phase] // 1000

    for phase, description in _PHASES.items():
        yield from _family(f"nv_inference_{phase}_duration_us", "counter", description, versions, microseconds(phase))
    counters: dict[str, tuple[str, Callable[[_VersionMetrics], float]]] = {
        "num_hits": ("Requests answered from the cache", lambda v: v.totals.cache_hits),
        "num_misses": ("Requests that succeeded after a cache miss", lambda v: v.totals.cache_misses),
        **{f"{name}_duration": (text, microseconds(f"cache_{name}")) for name, text in _CACHE_OUTCOMES.items()},
    }
    for name, (description, read) in counters.items():
        yield from _family(f"nv_cache_{name}_per_model", "counter", description, cached, read)


def _despina_metrics(versions: Sequence[_VersionMetrics]) -> Iterator[str]:
    """Yields the metrics that Triton lacks: histograms, refusals under load, restarts and live instances."""
    hosted = [each for each in versions if not each.model.steps]  # an ensemble has no queue and no workers
    yield from _histograms(REQUEST_SECONDS, "Time from arrival to response, of requests that succeeded", versions)
    yield from _histograms(QUEUE_SECONDS, "Time spent waiting for an instance, by requests that succeeded", hosted)
    yield from _histograms(BATCH_SIZE, "Rows in a batch", hosted)
    name = "despina_refusals_total"
    yield heading(name, "counter", "Requests that were refused under load")
    for each in versions:
        for cause, count in each.statistics.refusals.items():
            yield sample(name, f'{each.labels},cause="{cause.value}"', count)
    name = "despina_worker_restarts_total"
    yield from _family(name, "counter", "Workers that died or hung", hosted, lambda v: v.statistics.restarts)
    name, serving = "despina_instances_up", [each for each in hosted if not each.is_draining]
    yield from _family(name, "gauge", "Instances that take requests", serving, lambda v: len(v.model.whole_instances))


def _rollout_metrics(registry: ModelRegistry, versions: Sequence[_VersionMetrics]) -> Iterator[str]:
    """Yields each version's share of a rollout, and what became of a shadow version's copies."""
    rollouts = {model: record.rollout for record in registry if record.rollout for model in record.versions.values()}
    sharing = [each for each in versions if each.model in rollouts]
    name, text = "despina_version_share", "Share of the requests that name no version, from 0 to 1"
    yield from _family(name, "gauge", text, sharing, lambda v: rollouts[v.model].weights.get(v.model.version, 0))
    name = "despina_shadow_requests_total"
    if shadows := [each for each in sharing if each.model is rollouts[each.model].shadow_model]:
        yield heading(name, "counter", "Copies of requests for a shadow version")
    for each in shadows:
        counts = each.statistics.shadow
        outcomes = {"agreed": counts.compared - counts.disagreed, "disagreed": counts.disagreed}
        for outcome, count in (outcomes | {"failed": counts.failed, "dropped": counts.dropped}).items():
            yield sample(name, f'{each.labels},outcome="{outcome}"', count)


def _family(
    name: str,
    kind: str,
    description: str,
    versions: Sequence[_VersionMetrics],
    read: Callable[[_VersionMetrics], float],
) -> Iterator[str]:
    """Yields a metric's heading and one sample for each version, or nothing if there are no versions."""
    if versions:
        yield heading(name, kind, description)
    yield from (sample(name, each.labels, read(each)) for each in versions)


def _histograms(name: str, description: str, versions: Sequence[_VersionMetrics]) -> Iterator[str]:
    if versions:
        yield heading(name, "histogram", description)
    yield from (histogram(name, each.labels, each.totals.histograms[name]) for each in versions)


def _summaries(
    name: str, description: str, versions: Sequence[_VersionMetrics], phase: str, shares: Sequence[float]
) -> Iterator[str]:
    """Yields one phase's latency as a Prometheus summary in microseconds, with the quantiles in `shares`."""
    if versions:
        yield heading(name, "summary", description)
    for each in versions:
        summary = each.totals.summaries[phase]
        yield sample(f"{name}_count", each.labels, summary.count)
        yield sample(f"{name}_sum", each.labels, summary.total // 1000)
        for share, ns in zip(shares, summary.quantiles(shares, monotonic_ns()), strict=True):
            microseconds = ns if math.isnan(ns) else round(ns / 1000)
            yield sample(name, f'{each.labels},quantile="{format_number(share)}"', microseconds)
