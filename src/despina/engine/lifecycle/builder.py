"""Builds a model version that is ready to serve: its workers, its dispatcher, and the stages in front of that."""

import asyncio
import importlib.util
import time
from collections.abc import Mapping, Sequence

from despina.core.budgets.unsent_responses import UnsentResponses
from despina.core.errors import invalid, quote
from despina.core.log import logger
from despina.core.parameters import EXECUTION_ENV_PATH, MAX_QUEUE_SECONDS, SHARE_WEIGHTS
from despina.core.system.machine import usable_cpus
from despina.engine.cache.stage import ResponseCache
from despina.engine.chat.formats import TextFormat, text_format
from despina.engine.chat.setup import ChatSetup, find_tokenizer, read_loras
from despina.engine.chat.tokenizer import TokenizerProcess
from despina.engine.dispatch.rate_limits import RateLimits
from despina.engine.dispatch.single_response import SingleResponseStage
from despina.engine.dispatch.splitting import SplitStage
from despina.engine.ensemble.model import EnsembleModel
from despina.engine.inference.classification import ClassificationStage
from despina.engine.inference.request import Infer
from despina.engine.lifecycle.registry import ModelRecord, ModelRegistry
from despina.engine.lifecycle.snapshot import ModelSnapshot
from despina.engine.models.hosted import FINALIZE_UNUSED_SECONDS, HostedModel
from despina.engine.models.model import LoadedModel, ModelInit
from despina.engine.options import EngineOptions
from despina.engine.stats.statistics import Statistics
from despina.repository.backends.compiled import TRITON_BACKENDS
from despina.repository.backends.known import is_compiled
from despina.repository.backends.resolve import backend_of
from despina.repository.config.checks.parameters import EnvironmentSource
from despina.repository.definition import ModelDraft
from despina.repository.loaded_files import LoadedFiles
from despina.runtime.backend import ModelSource
from despina.workers.environments.cache import Environments
from despina.workers.placement import place_instances
from despina.workers.process import WorkerLaunch
from despina.workers.supervisor import Supervisor, WorkerAssignment, WorkerContext
from despina.workers.templates.shared_weights import SharedWeights

AssignmentsByVersion = Mapping[int, list[WorkerAssignment]]


def common_environment(drafts: Sequence[ModelDraft]) -> EnvironmentSource | None:
    """Returns the Python environment that a worker group's members share. Raises ServingError if theirs differ."""
    names = {draft.environment: draft.name for draft in drafts}
    if len(names) > 1:
        uses = " and ".join(f"{quote(name)} has {source or 'none of its own'}" for source, name in names.items())
        problem = f"the members of worker group {quote(drafts[0].config.worker_group)} have different environments"
        raise invalid(f"{problem}: {uses}; give all the same {EXECUTION_ENV_PATH}, or part them")
    (source,) = names
    return source


def _track_files(draft: ModelDraft, version: int) -> LoadedFiles:
    environment = draft.environment.path if draft.environment else None
    return LoadedFiles(draft.path, version, environment, may_link=backend_of(draft.config).is_python)


class ModelBuilder:
    """Makes a LoadedModel from a snapshot, for the Loader. Owns the shared environments, cache and rate limits."""

    def __init__(
        self,
        options: EngineOptions,
        registry: ModelRegistry,
        context: WorkerContext,
        infer: Infer,
        unsent: UnsentResponses | None = None,
    ) -> None:
        self._options = options
        self._registry = registry
        self._context = context
        self._infer = infer
        self._unsent = unsent
        self._cpus = options.cpus or usable_cpus()
        self._busy_poll_ns = options.busy_poll_us * 1000 if self._cpus > 1 else 0  # one core never idles meanwhile
        self.environments = Environments()
        self.cache = ResponseCache(options, registry)
        self.rate_limits = RateLimits(options.rate_limit, options.rate_limit_resources)

    async def assign_workers(
        self, namespace: str, members: Sequence[tuple[ModelSnapshot, int]], files: Sequence[LoadedFiles] = ()
    ) -> list[list[WorkerAssignment]]:
        """Places the instances of each (snapshot, version) in workers, and returns its assignments. Starts no worker.

        `files` are those of each version that is loaded already. Raises ServingError.
        """
        config, drafts = self._options.config, [snapshot.draft for snapshot, _ in members]
        assignments: list[list[WorkerAssignment]] = [[] for _ in members]
        environment = common_environment(drafts)
        interpreter = await self.environments.interpreter_of(environment) if environment else None
        files = files or [await asyncio.to_thread(_track_files, each.draft, version) for each, version in members]
        configs = [draft.config for draft in drafts]
        placements = place_instances(configs, self._cpus, config.gpus, self._options.gpu_isolation)
        needs_process = interpreter is not None or any(placement.unnumbered_gpu for placement in placements)
        needs_process |= is_compiled(configs[0].runtime)  # its library defines one model's API for the whole process
        shares_weights = configs[0].switch(SHARE_WEIGHTS, default=False)
        weights: SharedWeights | None = None
        in_server = self._options.isolation == "thread" and not (needs_process or shares_weights)
        for placement in placements:
            pinned_to = None if in_server else placement.pinned_to
            only_gpu = pinned_to or placement.unnumbered_gpu
            preload = None if interpreter else placement.preload
            launch = WorkerLaunch(
                placement.cpus, pinned_to, interpreter, in_server, self._busy_poll_ns, only_gpu, preload
            )
            supervisor = Supervisor(self._context, launch)
            for position, specs in placement.instances.items():
                draft, version = drafts[position], members[position][1]
                settings = config.settings_for(draft.backend)
                if is_compiled(draft.config.runtime):
                    folder = config.backend_directory or TRITON_BACKENDS
                    settings.setdefault("backend-directory", str(folder.absolute()))
                source = ModelSource(
                    draft.name,
                    version,
                    draft.path,
                    await asyncio.to_thread(draft.model_file, version, specs[0].gpu),
                    draft.config,
                    settings,
                    placement.cpus,
                    len(specs),
                    inspect=not assignments[position],
                    auto_complete=config.auto_complete,
                    in_group=len(members) > 1,
                    in_server=in_server,
                    is_newest=version == max(draft.versions),
                    namespace=namespace,
                    implementation=backend_of(draft.config).implementation,
                    kind=specs[0].kind,
                    gpu=specs[0].gpu,
                    gpu_is_optional=draft.gpu_is_optional,
                    modules=files[position].modules,
                )
                if shares_weights:
                    weights = weights or SharedWeights(self._context, launch, source, files[0], specs[0])
                assignment = (
                    weights.add_fork(specs[0]) if weights else supervisor.assign(source, files[position], specs)
                )
                assignments[position].append(assignment)
        return assignments

    def template_launches(self, draft: ModelDraft) -> list[WorkerLaunch]:
        """Returns the launches of the warm templates that the model's workers would be forked from."""
        config, options = draft.config, self._options
        in_server = options.isolation == "thread" and not is_compiled(config.runtime)
        if in_server or draft.is_ensemble or draft.environment or config.switch(SHARE_WEIGHTS, default=False):
            return []
        placements = place_instances([config], self._cpus, options.config.gpus, options.gpu_isolation)
        kinds = {(each.cpus, each.preload) for each in placements if each.preload is not None}
        return [WorkerLaunch(cpus, preload=preload, log_pipes=self._context.log_pipes) for cpus, preload in kinds]

    async def build(
        self, record: ModelRecord, snapshot: ModelSnapshot, version: int, assignments: list[WorkerAssignment] | None
    ) -> LoadedModel:
        """Loads one version, and puts its stages in front of it. Raises ServingError, and then leaves no worker behind.

        A member of a worker group is given its `assignments`; any other model gets workers of its own.
        """
        began, config = time.monotonic(), snapshot.draft.config
        max_queue_seconds = config.seconds(MAX_QUEUE_SECONDS, self._options.max_queue_seconds)
        statistics = self._statistics_for(record, snapshot, version)
        init = ModelInit(record.namespace, snapshot, version, statistics, max_queue_seconds, self._unsent)
        model: LoadedModel
        if snapshot.draft.is_ensemble:
            is_rewiring = version in record.versions and record.versions[version].snapshot is snapshot
            model = await EnsembleModel.load(init, self._registry, self._infer, is_rewiring)
        else:
            model = await self._load_hosted(init, assignments)
        if format := text_format(model.signature):
            try:
                model.chat = await self._set_up_chat(model, format)
            except BaseException:
                await model.unload(invalid("it has failed to load"), FINALIZE_UNUSED_SECONDS)
                raise
        stage = self.rate_limits.register_model(model)
        stage = SplitStage(model, stage) if model.signature.splits else stage
        stage = self.cache.make_stage(model, ClassificationStage(model, stage))
        model.first_stage = SingleResponseStage(stage) if model.decoupled else stage
        model.load_seconds = time.monotonic() - began
        return model

    async def update_instances(self, model: HostedModel, snapshot: ModelSnapshot) -> None:
        """Changes a serving model's instances to those of `snapshot`. If it raises ServingError, nothing changed."""
        if snapshot.draft.config.instance_group != model.snapshot.draft.config.instance_group:
            logger.info("updating the instances of model '%s' version %d", model.name, model.version)
        files = model.assignments[0].files
        (assignments,) = await self.assign_workers(model.namespace, [(snapshot, model.version)], [files])
        await model.update_instances(snapshot, assignments)

    async def _load_hosted(self, init: ModelInit, assignments: list[WorkerAssignment] | None) -> HostedModel:
        """Loads a model in workers, and once more if a file changed meanwhile. If so again, the model wrote it."""

        async def load() -> HostedModel:
            assigned = assignments or (await self.assign_workers(init.namespace, [(init.snapshot, init.version)]))[0]
            return await HostedModel.load(init, assigned, self.rate_limits.make_gate)

        model = await load()
        if model.has_mixed_files and not assignments:  # a group's worker opens only once
            logger.warning("a file of model '%s' has changed while it loaded, so it loads again", model.name)
            await model.unload(invalid("its files have changed"), FINALIZE_UNUSED_SECONDS)
            return await load()
        return model

    async def _set_up_chat(self, model: LoadedModel, format: TextFormat) -> ChatSetup:
        """Reads a text model's chat settings, and starts its tokenizer without waiting for it. Raises ServingError."""
        options, folder = self._options.chat, model.snapshot.draft.path / str(model.version)
        configs = [step.definition.config for step in model.steps.values()]
        source = await asyncio.to_thread(find_tokenizer, format, model.definition.config, folder, configs, options)
        loras = await asyncio.to_thread(read_loras, format, folder) if options.lora_separator else {}
        if not source:
            return ChatSetup(format, None, loras)
        # The server's own transformers comes first, since an engine may pin one that cannot parse tool calls.
        environments = (each.snapshot.draft.environment for each in (model, *model.steps.values()))
        environment = None if importlib.util.find_spec("transformers") else next(filter(None, environments), None)
        interpreter = await self.environments.interpreter_of(environment) if environment else None
        launch = WorkerLaunch(1, interpreter=interpreter, log_pipes=self._context.log_pipes)
        return ChatSetup(format, TokenizerProcess(model.name, source, launch), loras)

    def _statistics_for(self, record: ModelRecord, snapshot: ModelSnapshot, version: int) -> Statistics:
        """Returns the statistics of the copy that is replaced or was evicted, so that they go on, or else new ones."""
        old, config = record.versions.get(version), snapshot.draft.config
        if old and old.snapshot.draft.config.model_metrics == config.model_metrics:
            return old.statistics
        model_metrics, kept = record.evicted.get(version, (None, None))
        return kept if kept and model_metrics == config.model_metrics else Statistics(config, self._options.metrics)
