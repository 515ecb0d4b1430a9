"""The metrics of --model-control-mode=on-demand."""

from collections import Counter
from collections.abc import Iterator

from despina.engine.models.states import ModelState
from despina.engine.on_demand.loads import OnDemandLoads
from despina.frontends.metrics.text import gauge, heading, label_text, sample


def on_demand_lines(loads: OnDemandLoads, namespacing: bool) -> Iterator[str]:
    room, name = loads.room, "despina_on_demand_loads_total"
    yield heading(name, "counter", "Loads that a request has started") + sample(name, "", loads.loads)
    yield gauge("despina_on_demand_waiting_requests", "Requests that wait for their model to load", loads.waiting)
    name = "despina_on_demand_refusals_total"
    yield heading(name, "counter", "Requests that failed since their model was not loaded")
    yield from (sample(name, label_text({"reason": why.value}), count) for why, count in loads.refusals.items())
    name = "despina_model_evictions_total"
    yield heading(name, "counter", "Models that the server has unloaded by itself")
    yield from (sample(name, label_text({"reason": why}), count) for why, count in room.evictions.items())
    yield gauge("despina_memory_used_bytes", "Memory that counts towards the limit", room.ledger.running_bytes)
    yield gauge("despina_memory_limit_bytes", "The value of --model-memory-limit", room.policy.limit)
    sizes: Counter[str] = Counter()
    for model, account in room.ledger.accounts.items():
        if model.state is not ModelState.STOPPED:
            labels = {"model": model.name, "version": str(model.version)}
            labels |= {"namespace": model.namespace} if namespacing or model.namespace else {}
            sizes[label_text(labels)] += account.size
    name = "despina_model_memory_bytes"
    yield heading(name, "gauge", "Memory of a model version's workers")
    yield from (sample(name, labels, size) for labels, size in sizes.items())
