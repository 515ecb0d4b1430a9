"""The engine's side of --max-pending-bytes: its default, and what it needs to know of each model."""

from time import monotonic_ns

from despina.core.budgets.pending_requests import RequestBudget
from despina.core.errors import ServingError
from despina.core.requests import NO_PARAMETERS, RequestHeader
from despina.core.system.machine import usable_memory
from despina.engine.inference.context import RequestContext
from despina.engine.inference.request import Request
from despina.engine.lifecycle.registry import ModelRegistry
from despina.engine.models.hosted import HostedModel
from despina.engine.options import EngineOptions
from despina.engine.stats.statistics import FailureReason, RefusalReason

_SHARE_OF_MEMORY = 0.125  # the rest is for the models, and for responses


def make_budget(options: EngineOptions, registry: ModelRegistry) -> RequestBudget:
    """Returns the RequestBudget, with callbacks that apply each model's queue limits and count its refusals."""

    def max_wait_seconds(name: str) -> float:
        return model.max_queue_seconds if (model := registry.find_newest(name)) else options.max_queue_seconds

    def held(name: str) -> None:
        if isinstance(model := registry.find_newest(name), HostedModel):
            model.dispatcher.overload_log.suspect_overload(held=True)

    def refused(name: str) -> None:
        if model := registry.find_newest(name):
            model.statistics.refusals[RefusalReason.MAX_PENDING_BYTES] += 1
            model.statistics.count_failure(FailureReason.REJECTED, int(model.max_queue_seconds * 1e9))

    def refusal_for(name: str, ahead: int, deadline_ns: int) -> ServingError | None:
        model = registry.find_newest(name)
        if model is None or model.definition.config.has_sequences:  # a step waits only within its sequence
            return None
        context = RequestContext(deadline_ns=deadline_ns, max_queue_ns=int(model.max_queue_seconds * 1e9))
        request = Request(context, RequestHeader(name, "", ()), b"", NO_PARAMETERS, [])
        request.arrival_ns = monotonic_ns()
        if decision := model.dispatcher.check(request, ahead):
            model.statistics.refusals[decision.cause] += 1
            model.statistics.count_failure(FailureReason.REJECTED, 0, decision.error.message if decision.error else "")
        return decision.error if decision else None

    limit = options.max_pending_bytes or int(usable_memory() * _SHARE_OF_MEMORY)
    return RequestBudget(limit, max_wait_seconds, on_held=held, on_refused=refused, check_admission=refusal_for)
