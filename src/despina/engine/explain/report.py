"""The document of GET /v2/explain. docs/how-to/explain.md describes it."""

import asyncio
import functools
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any

from despina.core.durations import format_duration
from despina.core.errors import ServingError, counted
from despina.engine.explain import failure_advice, health, queue_advice, shape_advice, waiting_advice, work_advice
from despina.engine.explain.case import Advice, AdviceCase
from despina.engine.explain.recorder import Recorder, TimeSlice
from despina.engine.explain.window import ActivityWindow, latest_activity
from despina.engine.inference.context import Api, RequestContext
from despina.engine.inference.redaction import redact_lookup
from despina.engine.lifecycle.registry import ModelRecord, ModelRegistry
from despina.engine.models.model import LoadedModel
from despina.repository.backends.resolve import backend_of
from despina.repository.config.complete.graph import read_graph
from despina.workers.worker import InstanceHandle

_FORMAT_VERSION = 1
_PART_PHRASES = {
    "receiving": "to receiving and decoding it",
    "cache": "to the cache",
    "queue": "to waiting in the queue",
    "compute": "to the model's own work",
    "copies": "to copies, and the trip to the worker",
    "sending": "to sending the response",
}
_CPU_FIELDS = {"cores_used": "ran", "cores_awaited": "waited", "threads": "threads"}
FEWEST_REQUESTS = 10
_LEAST_SHARE = 0.15  # of a request's time
_LEAST_SECONDS = 0.0002

_FAILURE_RULES = (failure_advice.advise_splitting, failure_advice.advise_branching)
_QUEUE_RULES = (
    queue_advice.advise_dynamic_batching,
    shape_advice.advise_common_shapes,
    queue_advice.advise_no_queue_delay,
    queue_advice.advise_larger_batches,
    waiting_advice.advise_concurrent_batches,
    queue_advice.advise_more_instances,
    queue_advice.advise_more_sequence_slots,
)
_WORK_RULES = (
    work_advice.advise_on_stuck_batch,
    work_advice.advise_worker_group,
    work_advice.advise_concurrent_calls,
    waiting_advice.advise_awaiting,
    work_advice.advise_fewer_threads,
    work_advice.advise_cheaper_transfer,
    work_advice.advise_on_busy_event_loop,
)


async def make_report(
    recorder: Recorder, registry: ModelRegistry, server: dict[str, Any], name: str, context: RequestContext
) -> dict[str, Any]:
    """Returns the report on all models, or with a `name` on that model and all that it calls. Raises ServingError."""
    may_see_index = Api.MODEL_REPOSITORY not in context.denied
    try:
        asked = registry.find_record(name) if name else None
        if name and not (asked and may_see_index):
            registry.find(name, "")  # for its error
    except ServingError as error:
        raise redact_lookup(error, context, name, "") from None
    report = await report_on([asked] if asked else list(registry), recorder, registry, context, bool(name))
    return {"version": _FORMAT_VERSION, "server": server, **report}


async def report_on(
    records: list[ModelRecord],
    recorder: Recorder,
    registry: ModelRegistry,
    context: RequestContext,
    follows_calls: bool,
) -> dict[str, Any]:
    """Returns the `models` and `advice` of a report on these models, and if asked on all that they call."""
    cases = CaseCache(recorder, registry)
    rows: list[dict[str, Any]] = []
    advice: list[tuple[tuple[int, bool, float], dict[str, Any]]] = []
    for record in records:  # grows as it goes
        for state in health.version_states(record, context):
            model = health.serving_model(record, state)
            if model is None:
                rows.append(state)
                continue
            case = cases.case_of(model)
            failure = health.latest_failure(model, context) if case.window.sums["failures"] else None
            more = {"steps": [*_describe_steps(model, registry)], "latest_failure": failure}
            rows.append({**state, **_describe_model(model, case, cases.slices[model]), **more})
            weight = case.window.requests / case.window.span
            advice += [(each.rank(weight), _describe_advice(model, each)) for each in advise(case)]
            if follows_calls:
                names = [step.name for step in model.steps.values()]
                names += [each for each in case.window.family("calls") if isinstance(each, str)]  # failed ones too
                called = (registry.find_unambiguous(each, model.namespace) for each in names)
                records += dict.fromkeys(each for each in called if each and each not in records)
            await asyncio.sleep(0)
    return {
        "models": rows,
        "advice": [each for _, each in sorted(advice, key=lambda pair: pair[0])],
    }


def advise(case: AdviceCase) -> list[Advice]:
    """Runs all rules on a model, and returns the advice that is worth giving, that on failures first."""
    if case.is_shadow:  # no client waits for it, and a change of the config would change the real versions too
        return []
    on_failures = [each for rule in _FAILURE_RULES for each in rule(case)]
    if case.window.requests < FEWEST_REQUESTS:
        return on_failures
    least = max(_LEAST_SHARE * case.window.latency, _LEAST_SECONDS)
    # Where requests are refused, more is at stake than the time of the others.
    found = [each for rule in _QUEUE_RULES for each in rule(case) if each.at_stake >= least or case.refused_share]
    found += [each for rule in _WORK_RULES for each in rule(case) if each.at_stake >= least]
    if any(advice.kind == "threads" for advice in found):  # the cores only seem to be taken
        found = [advice for advice in found if advice.kind not in ("instances", "capacity")]
    return on_failures + sorted(found, key=Advice.rank)


class CaseCache:
    """Makes each model's AdviceCase once for a report, since the rules also look at its callees' cases."""

    def __init__(self, recorder: Recorder, registry: ModelRegistry) -> None:
        self._recorder = recorder
        self._registry = registry
        self._cases: dict[LoadedModel, AdviceCase] = {}
        self.slices: dict[LoadedModel, list[TimeSlice]] = {}

    def case_of(self, model: LoadedModel) -> AdviceCase:
        if model not in self._cases:
            config = model.definition.config
            self.slices[model] = slices = self._recorder.slices(model)
            batch = health.oldest_batch(model)
            steps = {number: step.name for number, step in model.steps.items()}
            self._cases[model] = AdviceCase(
                name=model.name,
                config=config,
                graph=read_graph(model.findings) if "inputs" in model.findings else {},
                is_async=bool(model.findings.get("async")),
                is_stacked=bool(model.findings.get("stacked")) and not model.decoupled,
                is_python=bool(model.instances) and backend_of(config).is_python,
                instances=len(model.whole_instances),
                slots=len(model.instances),
                workers=len({instance.worker for instance in model.instances}),
                cores=self._recorder.cores,
                window=ActivityWindow(latest_activity(slices), model.decoupled, steps),
                slices=slices,
                shapes=model.timings.close_reasons.shapes,
                oversized_rows=model.timings.oversized_rows,
                callee=functools.partial(self._callee_case, model),
                waiting=model.dispatcher.waiting,
                running_seconds=(monotonic_ns() - batch.sent_ns) / 1e9 if batch else 0.0,
                running_pid=batch.instance.worker.pid if batch else None,
                is_shadow=health.is_shadow(self._registry.get(model.name, model.namespace), model.version),
            )
        return self._cases[model]

    def _callee_case(self, caller: LoadedModel, name: str) -> AdviceCase | None:
        model = self._registry.find_newest(name, caller.namespace)
        return self.case_of(model) if model else None


def _describe_model(model: LoadedModel, case: AdviceCase, slices: list[TimeSlice]) -> dict[str, Any]:
    config, window, now_ns = case.config, case.window, monotonic_ns()
    described = {
        "backend": "ensemble" if case.config.is_ensemble else config.backend,
        "max_batch_size": config.max_batch_size,
        "batching": "sequence" if case.sequence_strategy else None if case.batching is None else "dynamic",
        "worker_group": config.worker_group or None,
        "instances": [*map(_describe_instance, model.whole_instances)],
        "max_concurrent_batches": config.max_concurrent_batches,
        "is_shadow": case.is_shadow,
        "restarts": model.statistics.restarts,
        "now": health.current_load(model, slices),
        "summary": _overdue_batch_warning(case) + _summarize_latency(case),
        "measured": None,
    }
    if slices:
        cpu = {name: window.mean_cpu(key) for name, key in _CPU_FIELDS.items()}
        described["measured"] = {
            "seconds": window.span,
            "ended_seconds_ago": (now_ns - slices[-1].end_ns) / 1e9,
            "requests": window.requests,
            "enough_for_advice": window.requests >= FEWEST_REQUESTS,
            "failures": window.sums["failures"],
            "refusals": window.sums["refusals"],
            "cache_hits": window.sums["cache_hits"],
            "requests_per_second": window.requests / window.span,
            "latency_seconds": {"mean": window.latency, "p50": window.percentile(0.5), "p99": window.percentile(0.99)},
            "time": [*_latency_parts(case)],
            "calls_overlap": window.call_share > 1.1,
            "batch_size": window.rows_per_batch,
            "parts_per_request": window.parts_per_request,
            "batches_closed_by": window.closed_by if described["batching"] else {},
            "busy_share": case.busy_share if case.instances else None,
            "cpu": cpu if window.sums["cpu_span_ns"] else None,
        }
    return described


def _describe_instance(instance: InstanceHandle) -> dict[str, Any]:
    spec = instance.spec
    return {"name": spec.name, "kind": spec.kind, "gpu": spec.gpu and spec.gpu.index, "pid": instance.worker.pid}


def _describe_steps(model: LoadedModel, registry: ModelRegistry) -> Iterator[dict[str, Any]]:
    """Yields an ensemble's steps, each with the positions of the steps whose outputs it takes."""
    steps = model.definition.config.steps
    for number, step in enumerate(steps, 1):
        taken = set(step.input_map.values())
        after = [position for position, other in enumerate(steps) if taken & set(other.output_map.values())]
        target = model.steps[number]
        record = registry.get(target.name, target.namespace)
        is_shared = step.model_version == -1 and record and record.rollout and len(record.rollout.weights) > 1
        yield {"model": step.model_name, "version": None if is_shared else str(target.version), "after": after}


def _latency_parts(case: AdviceCase) -> Iterator[dict[str, Any]]:
    """Yields the parts of a request's mean latency, in the order in which it meets them."""
    window = case.window
    if not window.requests:
        return
    yield {"part": "receiving", "seconds": window.receiving}
    if window.cache:
        yield {"part": "cache", "seconds": window.cache}
    own = window.compute - sum(map(window.seconds_in, window.calls))
    if not case.config.is_ensemble:
        yield {"part": "queue", "seconds": window.queue}
        yield {"part": "compute", "seconds": max(own, 0.0)}
    for calls in sorted(window.calls, key=lambda each: each.step):
        part = "step" if case.config.is_ensemble else "call"
        about = {"model": calls.model, "count": calls.count, "seconds_each": calls.seconds}
        about |= {"position": calls.step - 1} if calls.step else {}
        yield {"part": part, "seconds": window.seconds_in(calls), **about}
    if case.config.is_ensemble:  # its own time goes to writing its response
        yield {"part": "sending", "seconds": window.sending + window.copies + max(own, 0.0)}
    else:
        yield {"part": "copies", "seconds": window.copies}
        yield {"part": "sending", "seconds": window.sending}


def _overdue_batch_warning(case: AdviceCase) -> str:
    """Returns a sentence on a batch that is overdue, or "". The figures, which are of ended requests, would hide it."""
    running, waiting = format_duration(case.running_seconds), counted(case.waiting, "request")
    return f"A batch has been running for {running}, with {waiting} waiting. " if case.has_overdue_batch else ""


def _summarize_latency(case: AdviceCase) -> str:
    window = case.window
    failures = window.sums["failures"]
    if not window.requests:
        return "Every request failed." if failures else "It has answered no request since it was loaded."
    largest = max(_latency_parts(case), key=lambda part: part["seconds"])
    way = "the step" if case.config.is_ensemble else "calls to"
    place = _PART_PHRASES.get(largest["part"]) or f"to {way} {largest['model']}"
    if [step.model_name for step in case.config.steps].count(largest.get("model", "")) > 1:
        place += f" (step {largest['position'] + 1})"
    share = largest["seconds"] / window.latency
    summary = f"A request takes {format_duration(window.latency)}, of which {share:.0%} goes {place}."
    if failures:
        summary = f"{failures:,} of {failures + window.requests:,} requests failed. {summary}"
    if window.requests < FEWEST_REQUESTS:
        summary += f" Advice needs {FEWEST_REQUESTS} requests, and has {window.requests}."
    return summary


def _describe_advice(model: LoadedModel, advice: Advice) -> dict[str, Any]:
    return {
        "model": model.name,
        "kind": advice.kind,
        "title": advice.title,
        "why": advice.why,
        "needs": advice.needs,
        "seconds_at_stake": advice.at_stake,
        "failures_at_stake": advice.failures,
        "config": [{"model": name, "lines": lines} for name, lines in advice.config],
    }
