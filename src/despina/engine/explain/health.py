"""How a model version is doing now: its load, its failures, and why it does not serve."""

import re
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any

from despina.core.errors import abridged
from despina.engine.dispatch.dispatcher import Dispatcher
from despina.engine.dispatch.executor import InFlightBatch
from despina.engine.explain.recorder import TimeSlice
from despina.engine.inference.context import Api, RequestContext
from despina.engine.lifecycle.registry import ModelRecord
from despina.engine.models.model import LoadedModel

_NOW_NS = 3 * 10**9
_NOW_REQUESTS = 3  # "now" is at least as long as this many requests take, one after another
_LONGEST_REASON = 8000
# The parts that the server itself has written: in runtime/failures.py, and when a worker ends.
_EXCEPTION = re.compile(
    r"model '[^']*' (?:failed|gave an unusable output): (\w+)(?:: .*)? (\([\w.-]+, line \d+\))", re.DOTALL
)
_WORKER_EXIT = re.compile(r"the worker of model '[^']*' (exited with code -?\d+|was killed(?: by SIG[A-Z]+)?)")


def version_states(
    record: ModelRecord, context: RequestContext, longest: int = _LONGEST_REASON
) -> list[dict[str, str]]:
    """Returns the rows of the repository index that the caller may see, with their reasons cut to `longest`."""
    may_see_index = Api.MODEL_REPOSITORY not in context.denied
    rows = []
    for row in record.index_rows():
        if not (may_see_index or serving_model(record, row)):
            continue
        if record.versions and "version" not in row:  # a failed reload, which the serving versions tell of
            continue
        if (reason := row.pop("reason", None)) and may_see_index:
            row["reason"] = abridged(reason, longest)
        rows.append({"state": "NOT_LOADED", **row})
    return rows


def serving_model(record: ModelRecord, row: dict[str, str]) -> LoadedModel | None:
    return record.versions.get(int(row.get("version", -1)))


def is_shadow(record: ModelRecord | None, version: int) -> bool:
    return bool(record and record.rollout and record.rollout.shadow == version)


def oldest_batch(model: LoadedModel) -> InFlightBatch | None:
    return model.dispatcher.executor.oldest_running() if isinstance(model.dispatcher, Dispatcher) else None


def latest_failure(model: LoadedModel, context: RequestContext) -> dict[str, Any]:
    """Describes the model's latest failed request. Its error may quote a client's data, so only an operator gets it."""
    statistics = model.statistics
    message = statistics.last_failure_message
    is_denied = Api.MODEL_REPOSITORY in context.denied or Api.LOGGING in context.denied
    is_operator = (context.is_operator or context.is_trusted) and not is_denied
    return {
        "kind": statistics.last_failure_reason.name.lower(),
        "cause": _cause_of(message),
        "message": (is_operator and message) or None,
        "seconds_ago": (monotonic_ns() - statistics.last_failure_ns) / 1e9,
    }


def _cause_of(message: str) -> str | None:
    """Returns what any client may know of an error: the exception's type and place, or how the worker ended."""
    if found := _EXCEPTION.search(message):
        return f"{found[1]} {found[2]}"
    found = _WORKER_EXIT.search(message)
    return f"its worker {found[1]}" if found else None


def current_load(model: LoadedModel, slices: Sequence[TimeSlice], lag_ns: int = 0) -> dict[str, Any]:
    """Returns the figures of the last 3 s, or of longer for a slow model. The slices may be `lag_ns` behind."""
    now_ns, batch = monotonic_ns(), oldest_batch(model)
    usual_ns = slices[-1].sums["request_ns"] // max(slices[-1].sums["requests"], 1) if slices else 0
    until_ns = now_ns - lag_ns
    since_ns = until_ns - max(_NOW_NS, _NOW_REQUESTS * usual_ns)
    recent = [each for each in slices if each.end_ns > since_ns]

    def total(*keys: str) -> int:
        return sum(each.sums[key] for each in recent for key in keys)

    seconds = 1.0
    if recent:
        # The time since the last answer belongs to requests that are not counted yet, if the next answer is due.
        is_steady = until_ns - recent[-1].end_ns < 2 * usual_ns * model.is_busy
        seconds = max((recent[-1].end_ns if is_steady else until_ns) - recent[0].start_ns, _NOW_NS) / 1e9
    requests, failures, batches = total("requests"), total("failures"), total("batches")
    receiving_ns = total("receiving_ns") / (requests + failures or 1)
    latency_ns = receiving_ns + total("request_ns", "late_sending_ns") / (requests or 1)
    return {
        "requests_per_second": requests / seconds,
        "failures_per_second": failures / seconds,
        "latency_seconds": latency_ns / 1e9 if requests else None,
        "batch_size": total("rows") / batches if batches else None,
        "waiting": model.dispatcher.waiting,
        "running_seconds": ((now_ns - batch.sent_ns) / 1e9 if batch else 0) or None,
    }
