"""The documents of GET /v2/status, which the status page polls: a light list of all models, and one model's detail."""

import asyncio
import collections
import dataclasses
import weakref
import zlib
from time import monotonic_ns
from typing import Any

from despina.core.errors import Code, ServingError, quote
from despina.core.signature import TensorSignature
from despina.engine.explain import health
from despina.engine.explain.memory import MemoryMeter
from despina.engine.explain.recorder import Recorder
from despina.engine.explain.report import CaseCache, advise, report_on
from despina.engine.explain.window import latest_activity
from despina.engine.inference.context import Api, RequestContext
from despina.engine.lifecycle.registry import UNLOADED, ModelRecord, ModelRegistry
from despina.engine.models.model import LoadedModel
from despina.engine.stats.shadow_counts import ShadowCounts

_LONGEST_REASON = 300
_FAILING_SHARE = 0.05
_FIRST_BATCH_SECONDS = 10.0  # before a model that has answered nothing yet, and so may just be slow, counts as stuck
_ADVISED_PER_POLL = 8  # the rules cost as much as many rows, so the models take turns
_TURN_NS = 1_000_000  # for which the list may hold the event loop


class StatusBoard:
    """Describes the models to the status page. It reads the registry's records only, so it never loads a model."""

    def __init__(self, recorder: Recorder, registry: ModelRegistry) -> None:
        self._recorder = recorder
        self._registry = registry
        self._memory = MemoryMeter()
        # When each model's advice was last worked out, and the title of the first.
        self._advice: weakref.WeakKeyDictionary[LoadedModel, tuple[int, str | None]] = weakref.WeakKeyDictionary()

    async def list_models(self, context: RequestContext) -> list[dict[str, Any]]:
        """Returns a row for each model version that the caller may see."""
        cases = CaseCache(self._recorder, self._registry)
        serving = list(self._registry.serving_models())
        self._memory.refresh(serving)
        await self._update_advice(serving, cases)
        rows, yielded_ns = [], monotonic_ns()
        for record in self._registry:
            for state in health.version_states(record, context, _LONGEST_REASON):
                row: dict[str, Any] = {"key": _key_of(record), **state}
                if model := health.serving_model(record, state):
                    row |= self._describe_serving(record, model, cases, context)
                else:
                    row["condition"] = _condition_out_of_service(record, state)
                    row["loads_on_demand"] = self._registry.is_offered(record) and not record.versions
                rows.append(row | _describe_rollout(record, int(state.get("version", -1))))
            if monotonic_ns() - yielded_ns > _TURN_NS:
                await asyncio.sleep(0)
                yielded_ns = monotonic_ns()
        return rows

    async def describe_model(self, key: str, context: RequestContext) -> dict[str, Any]:
        """Returns the report on one model and its callees, and how to call each of its versions."""
        record = next((each for each in self._registry if key.startswith(each.name) and _key_of(each) == key), None)
        if record is None or not (states := health.version_states(record, context)):
            raise ServingError(Code.NOT_FOUND, f"Request for unknown model: {quote(key)} is not found")
        interfaces = {str(version): _describe_interface(model) for version, model in record.versions.items()}
        refusal = context.denied.get(Api.INFERENCE)
        report = await report_on([record], self._recorder, self._registry, context, follows_calls=True)
        return {
            "versions": report["models"][: len(states)],
            "advice": report["advice"],
            "interfaces": {} if record.is_private else interfaces,
            "inference_refusal": refusal and refusal.message,
        }

    async def _update_advice(self, models: list[LoadedModel], cases: CaseCache) -> None:
        """Runs the advice rules on the few models that have had work and have waited longest for their turn."""
        turns = {model: self._advice.get(model, (0, None))[0] for model in models}
        due = [model for model in models if model.is_busy or model.statistics.last_ended_ns > turns[model]]
        for model in sorted(due, key=turns.__getitem__)[:_ADVISED_PER_POLL]:
            self._advice[model] = monotonic_ns(), next((each.title for each in advise(cases.case_of(model))), None)
            await asyncio.sleep(0)

    def _describe_serving(
        self, record: ModelRecord, model: LoadedModel, cases: CaseCache, context: RequestContext
    ) -> dict[str, Any]:
        config = model.definition.config
        slices, lag_ns = self._recorder.sampled_slices(model)
        recent = latest_activity(slices)
        requests, failures = (sum(each.sums[key] for each in recent) for key in ("requests", "failures"))
        places = collections.Counter(
            f"GPU {each.spec.gpu.index}" if each.spec.gpu else each.spec.kind for each in model.whole_instances
        )
        return {
            "condition": _condition_in_service(record, model, cases, failures / (requests + failures or 1)),
            "backend": "ensemble" if config.is_ensemble else config.backend,
            "instances": places,
            "steps": len(model.steps),
            "worker_group": config.worker_group or None,
            "restarts": model.statistics.restarts,
            "now": health.current_load(model, slices, lag_ns),
            "recent": {"requests": requests, "failures": failures},
            "latest_failure": health.latest_failure(model, context) if failures else None,
            "advice": self._advice.get(model, (0, None))[1],
            **self._memory.describe(model),
        }


def _key_of(record: ModelRecord) -> str:
    """Returns what the page calls a model by: its name, with a checksum of its namespace, which is a path."""
    return f"{record.name}@{zlib.crc32(ascii(record.namespace).encode()):08x}" if record.namespace else record.name


def _describe_rollout(record: ModelRecord, version: int) -> dict[str, Any]:
    """Returns a version's `weight`, from 0 to 1, and its counters as a `shadow`. Each is None if it has none."""
    model = record.versions.get(version)
    if health.is_shadow(record, version):
        return {"weight": None, "shadow": dataclasses.asdict(model.statistics.shadow if model else ShadowCounts())}
    return {"weight": record.rollout.weights.get(version, 0.0) if record.rollout and model else None, "shadow": None}


def _condition_out_of_service(record: ModelRecord, state: dict[str, str]) -> str:
    if state["state"] == "NOT_LOADED":
        return "evicted" if record.evicted else "not_loaded"
    if state["state"] != "UNAVAILABLE":
        return state["state"].lower()
    reason = state.get("reason", "")
    is_on_purpose = reason.startswith(UNLOADED) or (reason.startswith("its step") and reason.endswith(UNLOADED))
    return "unloaded" if is_on_purpose else "failed"


def _condition_in_service(record: ModelRecord, model: LoadedModel, cases: CaseCache, failed_share: float) -> str:
    if not model.is_up:
        return "down"
    if _is_stuck(model, cases):
        return "stuck"
    if failed_share >= _FAILING_SHARE:
        return "failing"
    has_failed_reload = model.version in record.notes or None in record.notes
    return "degraded" if has_failed_reload or not all(each.instances for each in model.assignments) else "ready"


def _is_stuck(model: LoadedModel, cases: CaseCache) -> bool:
    """Returns whether a batch of the model, or of a step that it waits for, is overdue."""
    if model.steps:
        return model.is_busy and any(_is_stuck(step, cases) for step in set(model.steps.values()))
    batch = health.oldest_batch(model)
    if batch is None or monotonic_ns() - batch.sent_ns < 10**9:  # which spares nearly all models their case
        return False
    case = cases.case_of(model)
    return case.has_overdue_batch and (case.window.requests > 0 or case.running_seconds > _FIRST_BATCH_SECONDS)


def _describe_interface(model: LoadedModel) -> dict[str, Any]:
    """Returns what a client needs to know in order to call the model."""

    def describe(tensor: TensorSignature) -> dict[str, Any]:
        shape = list(tensor.client_shape)
        return {"name": tensor.name, "datatype": tensor.datatype.name, "shape": shape, "optional": tensor.optional}

    return {
        "inputs": [*map(describe, model.signature.inputs.values())],
        "outputs": [*map(describe, model.signature.outputs.values())],
        "max_batch_size": model.signature.max_batch_size,
        "decoupled": model.decoupled,
        "sequence_id": _sequence_id_type(model),
    }


def _sequence_id_type(model: LoadedModel) -> str | None:
    """Returns "string" or "number" if the model, or one of its steps, takes only sequences, and otherwise None."""
    if (sequences := model.definition.config.sequence_batching) is None:
        kinds = {_sequence_id_type(step) for step in set(model.steps.values())}
        return next((kind for kind in ("string", "number") if kind in kinds), None)
    controls = [control for tensor in sequences.control_input for control in tensor.control]
    return "string" if any(control.data_type == "TYPE_STRING" for control in controls) else "number"
