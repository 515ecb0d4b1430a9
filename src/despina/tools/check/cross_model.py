"""Checks what lies between models: the steps of ensembles, and worker groups."""

import collections

from despina.core.errors import ServingError, quote, suggestion
from despina.core.parameters import VERSION_WEIGHTS, WORKER_GROUP
from despina.core.rollout import RolloutConfig
from despina.engine.ensemble.model import MAX_DEPTH, EnsembleModel, check_split_sequences, find_step
from despina.engine.lifecycle.builder import common_environment
from despina.engine.lifecycle.registry import ModelRecord, ModelRegistry
from despina.engine.models.model import LoadedModel
from despina.engine.rollout.split import Rollout, require_same_interface
from despina.repository.config.checks.ensembles import check_steps, step_path
from despina.repository.config.fields import MapKey
from despina.scheduling.ensemble.graph import MixedStreamsError
from despina.tools.check.checked_model import FIX_ERRORS, CheckedModel
from despina.tools.check.opener import model_init_for

CheckedModels = dict[ModelRecord, list[CheckedModel]]  # more than one for a name is a fault

_GROUP = ("parameters", MapKey(WORKER_GROUP))
_GROUP_TYPO_SIMILARITY = 0.8


def _check_rollout(record: ModelRecord, checked: CheckedModel) -> None:
    """Reports versions that cannot share requests, and has ensembles checked against the one that they would call."""
    try:
        config = checked.draft and RolloutConfig.from_parameters(checked.draft.config.parameters)
    except ValueError:  # reported with the config
        return
    if config:
        record.rollout = Rollout(config, checked.versions)
        known = {number: each for number, each in checked.versions.items() if number not in checked.unknown_tensors}
        try:
            require_same_interface(config, known)
        except ServingError as error:
            report = checked.new_report()
            report.fault(("parameters", MapKey(VERSION_WEIGHTS)), error.message)
            checked.findings.add_report(report)


def step_records(record: ModelRecord, checked: CheckedModel, registry: ModelRegistry) -> list[ModelRecord | None]:
    """Returns the model of each of an ensemble's steps, or None for a name that is no model's, or more than one's."""

    def find(name: str) -> ModelRecord | None:
        try:
            return registry.find_record(name, record.namespace)
        except ServingError:
            return None

    return [find(name) for name in checked.draft.config.step_models] if checked.draft else []


class EnsembleChecker:
    """Checks ensembles against their steps' models. Use it once all other models have been checked."""

    def __init__(self, checked_models: CheckedModels, registry: ModelRegistry) -> None:
        self._models = checked_models
        self._registry = registry
        self._done: set[ModelRecord] = set()
        self._depths: collections.Counter[ModelRecord] = collections.Counter()  # 0 for a model that is no ensemble

    def check(self, record: ModelRecord, within: tuple[ModelRecord, ...] = ()) -> None:
        """Checks a model's steps first if it is an ensemble, and registers its versions. `within` detects cycles."""
        if record in self._done:
            return
        for checked in self._models[record]:
            if checked.draft and checked.draft.is_ensemble:
                self._check_ensemble(record, checked, (*within, record))
        self._done.add(record)
        record.versions = self._models[record][0].versions
        _check_rollout(record, self._models[record][0])

    def _check_ensemble(self, record: ModelRecord, checked: CheckedModel, within: tuple[ModelRecord, ...]) -> None:
        """Reports cycles, steps whose models are missing or would not load, and tensors that do not match."""
        assert checked.draft
        config, report = checked.draft.config, checked.new_report()
        targets = step_records(record, checked, self._registry)
        models: dict[int, LoadedModel] = {}
        for number, (step, target) in enumerate(zip(config.steps, targets, strict=True), 1):
            name, version, path = step.model_name, step.model_version, step_path(number, "model_name")
            if not name or version < -1:
                continue  # reported with the config
            if target in within:
                cycle = " -> ".join(quote(each.name) for each in (*within[within.index(target) :], target))
                report.fault(path, f"step {number} makes a cycle of ensembles: {cycle}; name another model")
                continue
            if target:
                self.check(target, within)
                self._depths[record] = max(self._depths[record], self._depths[target] + 1)
                if self._depths[target] == MAX_DEPTH:
                    problem = f"step {number} would put ensembles within each other more than {MAX_DEPTH} deep"
                    report.fault(path, f"{problem}; list the steps of {quote(name)} here")
                if any(each.findings.has_errors for each in self._models[target]):
                    problem = f"step {number} needs the model {quote(name)}, which would not load"
                    report.fault(path, f"{problem}; {FIX_ERRORS}")
                if not target.versions:
                    continue
            if (model := find_step(self._registry, record.namespace, number, name, version, report)) and target:
                other = self._models[target][0]
                if model.version not in other.unknown_tensors:
                    models[number] = model
                elif not other.findings.has_errors:
                    problem = f"step {number} is not checked against the tensors of {quote(name)}, which are unknown"
                    checked.findings.note(checked.fault_at(path, f"{problem}; {other.unknown_tensors[model.version]}"))
        for version in checked.draft.versions:
            checked.finish_version(version, {"decoupled": any(model.decoupled for model in models.values())})
        if not checked.unknown_tensors:  # its own tensors have types and dims
            check_steps(config, {number: model.signature for number, model in models.items()}, report)
        check_split_sequences(config, models, report)
        checked.findings.error(*report.faults, fix="correct the name, or add the model or its repository")
        if len(models) == len(config.steps) and not checked.findings.has_errors:
            _check_streams(checked, models)


def _check_streams(checked: CheckedModel, models: dict[int, LoadedModel]) -> None:
    """Reports an ensemble that mixes the streams of decoupled steps, by building it as the server would."""
    assert checked.draft
    version, own = next(iter(checked.versions.items()))
    try:
        EnsembleModel(model_init_for(checked.draft, version), own.definition, models, lambda request: None)
    except MixedStreamsError as error:
        checked.findings.error(checked.fault_at(step_path(error.step.number), str(error)))


def check_worker_groups(checked_models: CheckedModels) -> None:
    """Reports a worker group whose members' environments differ, or whose name looks like a typo of another's."""
    groups: dict[tuple[str, str], list[CheckedModel]] = collections.defaultdict(list)
    for record, (checked, *_) in checked_models.items():
        if checked.draft and not checked.draft.is_ensemble and (name := checked.draft.config.worker_group):
            groups[record.namespace, name].append(checked)
    for (_, name), members in groups.items():
        try:
            common_environment([member.draft for member in members if member.draft])
        except ServingError as error:
            for member in members:
                member.findings.error(member.fault_at(_GROUP, error.message))
        others = [other for _, other in groups if other != name]
        if len(members) == 1 and (close := suggestion(name, others, _GROUP_TYPO_SIMILARITY)):
            problem = f"no other model is in the worker group {quote(name)}{close}"
            fix = "give the models that call each other the same name, or remove the parameter"
            members[0].findings.warning(members[0].fault_at(_GROUP, f"{problem}; {fix}"))
