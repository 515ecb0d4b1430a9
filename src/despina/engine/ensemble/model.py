"""A model that is a graph of other models."""

import asyncio
from collections.abc import Mapping, Sequence

from despina.core.config import ModelConfig
from despina.core.errors import ServingError, listing, quote
from despina.core.parameters import BRANCHING, SPLIT_BATCHES
from despina.engine.ensemble.run import EnsembleScheduler
from despina.engine.inference.request import Infer, Request
from despina.engine.inference.responder import OutputDecoder, Responder
from despina.engine.lifecycle.registry import ModelRegistry
from despina.engine.lifecycle.warmup import run_samples
from despina.engine.models.model import LoadedModel, ModelInit
from despina.engine.stats.statistics import Statistics
from despina.repository.config.checks.ensembles import check_steps, step_path
from despina.repository.config.faults import ConfigError, Report
from despina.repository.config.fields import MapKey
from despina.repository.definition import ModelDefinition
from despina.scheduling.ensemble.graph import EnsembleGraph, GraphStep, MixedStreamsError

MAX_DEPTH = 32  # of ensembles within ensembles; each takes about ten frames of the stack


class EnsembleModel(LoadedModel):
    """A loaded ensemble. It has no instances, and is bound to the loads that its steps' models had when it loaded."""

    dispatcher: EnsembleScheduler

    def __init__(
        self, init: ModelInit, definition: ModelDefinition, models: Mapping[int, LoadedModel], infer: Infer
    ) -> None:
        """Builds the graph from `models`, which are by step number. Raises MixedStreamsError."""
        super().__init__(init, definition)
        self.steps = models
        inner_depths = [each.depth for each in models.values() if isinstance(each, EnsembleModel)]
        self.depth: int = 1 + max(inner_depths, default=0)
        self._infer = infer
        steps = []
        for number, step in enumerate(definition.config.steps, 1):
            model = models[number]
            wanted = "" if step.model_version == -1 else str(model.version)
            maps = step.input_map, step.output_map
            steps.append(GraphStep(number, model.signature, wanted, model.decoupled, *maps, model))
        self._graph = EnsembleGraph(self.signature, steps, definition.config.switch(BRANCHING, False))
        self.labels = {**self._inherited_labels(), **definition.labels}
        self.responder = Responder(OutputDecoder(self.signature), self.statistics)
        self.dispatcher = self._make_scheduler(self.responder, init.max_queue_seconds)

    @staticmethod
    async def load(init: ModelInit, registry: ModelRegistry, infer: Infer, is_rewiring: bool) -> "EnsembleModel":
        """Builds an ensemble once its steps have loaded or failed. `is_rewiring` (only they changed) skips warm-up."""
        draft = init.snapshot.draft
        report = draft.new_report()
        models: dict[int, LoadedModel] = {}
        for number, step in enumerate(draft.config.steps, 1):
            if found := find_step(registry, init.namespace, number, step.model_name, step.model_version, report):
                models[number] = found
                if isinstance(found, EnsembleModel) and found.depth >= MAX_DEPTH:
                    problem = f"step {number} would put ensembles within each other more than {MAX_DEPTH} deep"
                    fix = f"list the steps of {quote(found.name)} here"
                    report.fault(step_path(number, "model_name"), f"{problem}; {fix}")
        check_steps(draft.config, {number: model.signature for number, model in models.items()}, report)
        check_split_sequences(draft.config, models, report)
        report.raise_faults()
        decoupled = any(model.decoupled for model in models.values())
        definition = await asyncio.to_thread(draft.finish, {"decoupled": decoupled})
        try:
            model = EnsembleModel(init, definition, models, infer)
        except MixedStreamsError as error:
            raise ConfigError([report.make_fault(step_path(error.step.number), str(error))]) from None
        if not is_rewiring:
            await model._warm_up()
        return model

    @property
    def is_up(self) -> bool:
        return all(model.is_up for model in self.steps.values())

    async def is_ready(self) -> bool:
        return all(await asyncio.gather(*(model.is_ready() for model in set(self.steps.values()))))

    async def _stop(self, reason: ServingError, timeout: float) -> None:
        """Refuses new requests. Those that are under way end with their steps."""
        self.dispatcher.refusal = reason

    def _make_scheduler(self, responder: Responder, max_queue_seconds: float = 0.0) -> EnsembleScheduler:
        scheduling = self.definition.config.ensemble_scheduling
        max_in_flight = scheduling.max_inflight_requests if scheduling else 0
        return EnsembleScheduler(
            self._graph, self.namespace, self.steps, max_in_flight, responder, max_queue_seconds, self._infer
        )

    def _inherited_labels(self) -> dict[str, tuple[str, ...]]:
        """Returns the class labels that each output has in the step that makes it, or in all that may."""
        inherited = {}
        for name in self.signature.outputs:
            origins = self._graph.origins[name]
            labels, *others = {self.steps[source].labels.get(there) if source else None for source, there in origins}
            if labels is not None and not others:
                inherited[name] = labels
        return inherited

    async def _warm_up(self) -> None:
        scheduler = self._make_scheduler(Responder(self.responder.outputs, Statistics()))  # so that nothing is counted

        def run(requests: Sequence[Request]) -> None:
            for request in requests:
                scheduler.submit(request)

        await run_samples(self.definition, self.signature, run, reshape=False)


def check_split_sequences(config: ModelConfig, models: Mapping[int, LoadedModel], report: Report) -> None:
    """Reports split_batches on an ensemble that runs sequences, since each part would start or end the sequence."""
    for number, model in models.items() if config.switch(SPLIT_BATCHES, False) else ():
        if _has_sequences(model):
            problem = f"{SPLIT_BATCHES} cannot go with step {number}, whose model {quote(model.name)} runs sequences"
            report.fault(("parameters", MapKey(SPLIT_BATCHES)), f"{problem}; remove it")


def _has_sequences(model: LoadedModel) -> bool:
    return model.definition.config.has_sequences or any(map(_has_sequences, model.steps.values()))


def find_step(
    registry: ModelRegistry, namespace: str, number: int, name: str, version: int, report: Report
) -> LoadedModel | None:
    """Returns the loaded model that a step names. If there is none, it adds a fault to `report` and returns None."""
    try:
        record = registry.find_record(name, namespace)
    except ServingError as error:
        report.fault(step_path(number, "model_name"), f"step {number}: {error.message}")
        return None
    if record is None:
        problem = f"step {number} names the model {quote(name)}, which no repository has"
        report.fault(step_path(number, "model_name"), problem + registry.suggest(name))
        return None
    try:
        return registry.find(name, str(version), namespace)
    except ServingError as error:
        if record.versions and version not in record.failures:
            problem = f"step {number} asks for version {version} of model {quote(name)}"
            problem += " (which is what no model_version means)" if version == 0 else ""
            fix = f"write model_version: -1 for the newest, or choose from {listing(sorted(record.versions))}"
            report.fault(step_path(number, "model_version"), f"{problem}; {fix}")
        else:
            reason = record.failures.get(version) or next(iter(record.failures.values()), error.message)
            problem = f"step {number} needs the model {quote(name)}, which failed to load"
            report.fault(step_path(number, "model_name"), f"{problem}: {reason}")
        return None
