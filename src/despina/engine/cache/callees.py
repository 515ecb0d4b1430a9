"""Which other models a cached response may depend on: those that its model has called, and their callees in turn."""

import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from despina.core.errors import ServingError
from despina.engine.lifecycle.registry import NO_VERSION, ModelRecord, ModelRegistry
from despina.engine.models.model import LoadedModel

MAX_ABSENT_CALLEES = 256  # of one caller, which may take their names from its clients

_Name = tuple[str, str]  # a model's, and a version as it was asked for
ANY_ABSENT: _Name = "", ""  # stands for the absent callees past that limit
MAX_NAME_LENGTH = 255  # the longest name of a folder, and so of a model


class Callee(NamedTuple):
    """One callee, in a list that starts from the cached model."""

    caller: int  # 0 for the cached model, 1 for the list's first, and so on
    name: str
    version: str
    model: LoadedModel | None  # that answers to the name now


class CallGraph:
    """Which models each model has been seen to call. A call cannot be traced to one request, so it counts for all."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._callees: weakref.WeakKeyDictionary[ModelRecord, dict[_Name, None]] = weakref.WeakKeyDictionary()
        self.generation = 0  # grows whenever a name may come to mean another model
        self.callee_count = 0  # grows with each callee that is learnt

    def on_registry_changed(self) -> None:
        self.generation += 1

    def note_call(self, namespace: str, caller: str, name: str, version: str) -> None:
        """Notes that `caller` has called a model, or has asked whether it is ready."""
        record = self._registry.get(caller, namespace)
        if record is None or max(len(name), len(version)) > MAX_NAME_LENGTH:
            return
        callees, callee = self._callees.setdefault(record, {}), (name, version)
        if callee not in callees and len(callees) >= MAX_ABSENT_CALLEES and not self._find(namespace, callee):
            callee = ANY_ABSENT
        if callee not in callees:
            callees[callee] = None
            self.callee_count += 1

    def callees_of(self, root: LoadedModel) -> list[Callee] | None:
        """Returns the model's callees and theirs, or None while a call may reach another load than its name means."""
        links, makes_calls, is_settled = self._walk(root)
        if any(map(self._is_shared_out, links)):
            return None
        if not makes_calls:  # an ensemble's key covers its steps
            return []
        return links if is_settled else None

    def reaches_several_versions(self, root: LoadedModel) -> bool:
        """Returns whether a rollout shares out any of the calls below the model."""
        return any(map(self._is_shared_out, self._walk(root)[0]))

    def _walk(self, root: LoadedModel) -> tuple[list[Callee], bool, bool]:
        """Returns the callees, whether any is not a step, and whether each name means the load that it reaches."""
        links: list[Callee] = []
        callers, seen = [(0, root)], {root}
        makes_calls, is_settled = False, self._find(root.namespace, (root.name, str(root.version))) is root
        for index, caller in callers:
            record = self._registry.get(caller.name, caller.namespace)
            names = dict(self._callees.get(record, {})) if record else {}
            for member, is_changing in self._group_members(caller):  # the engine does not see direct calls
                names |= dict.fromkeys([(member.name, ""), (member.name, str(member.version))])
                is_settled &= not is_changing
            makes_calls |= bool(names)
            for number, bound in caller.steps.items():
                version = caller.definition.config.steps[number - 1].model_version
                names[step := (bound.name, "" if version == -1 else str(version))] = None
                is_settled &= self._find(caller.namespace, step) is bound
            for name in names:
                links.append(Callee(index, *name, model := self._find(caller.namespace, name)))
                if model and model not in seen:
                    seen.add(model)
                    callers.append((len(links), model))
        return links, makes_calls, is_settled

    def resolve(self, root: LoadedModel, names: Iterable[tuple[int, str, str]]) -> list[Callee]:
        """Returns the callees of a stored entry, each with the model that its name means here and now."""
        links: list[Callee] = []
        for index, name, version in names:
            caller = links[index - 1].model if index else root
            model = self._find(caller.namespace, (name, version)) if caller else None
            links.append(Callee(index, name, version, model))
        return links

    def adopt(self, root: LoadedModel, links: list[Callee]) -> None:
        """Records the calls that another server has seen: a hit makes none, but its callers' entries depend on them."""
        for index, name, version, _ in links:
            if (caller := links[index - 1].model if index else root) and not caller.steps:
                self.note_call(caller.namespace, caller.name, name, version)

    def served_names(self) -> list[tuple[str, int]]:
        return [(model.name, model.version) for model in self._registry.serving_models()]

    def _find(self, namespace: str, name: _Name) -> LoadedModel | None:
        try:
            return self._registry.find(*name, namespace) if self._registry.records_named(name[0], namespace) else None
        except ServingError:
            return None

    def _is_shared_out(self, link: Callee) -> bool:
        """Returns whether a rollout sends some of these calls to other versions."""
        model = link.model
        record = self._registry.get(model.name, model.namespace) if model and link.version in NO_VERSION else None
        return bool(record and record.rollout and len(record.rollout.weights) > 1)

    def _group_members(self, model: LoadedModel) -> Iterator[tuple[LoadedModel, bool]]:
        """Yields each model of its worker group, and whether a direct call may reach a load that is not serving."""
        group, workers = model.definition.config.worker_group, {each.worker for each in model.instances}
        for record in self._registry if group else ():
            for member in record.models:
                if member.namespace == model.namespace and member.definition.config.worker_group == group:
                    theirs = {each.worker for each in member.instances}
                    is_apart = bool(workers and theirs) and workers.isdisjoint(theirs)
                    yield member, record.is_loading or (member in record.retiring and not is_apart)
