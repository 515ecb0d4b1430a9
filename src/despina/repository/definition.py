"""Turns a model's folder into a complete, valid config, in two steps.

`read_model` does all that needs no framework. A worker then opens the model's file, and `ModelDraft.finish` completes
and checks the config with what it found.
"""

import copy
import os
import sys
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from despina.core.config import ModelConfig
from despina.core.errors import quote
from despina.core.parameters import SPLIT_BATCHES
from despina.core.system.gpus import Gpu
from despina.core.system.paths import join_inside
from despina.core.system.text import NotText, decode
from despina.repository.backends.known import LLM, KnownBackend, is_compiled
from despina.repository.backends.resolve import backend_of, find_model_file, resolve_backend
from despina.repository.config.checks import support
from despina.repository.config.checks.batching import check_batching, set_default_preferred_size
from despina.repository.config.checks.ensembles import check_ensemble_graph, is_ensemble, resolve_ensemble
from despina.repository.config.checks.instances import resolve_instance_groups
from despina.repository.config.checks.model_file import check_against_graph
from despina.repository.config.checks.parameters import EnvironmentSource, check_parameters, find_environment
from despina.repository.config.checks.rollouts import check_rollout, set_default_version_policy
from despina.repository.config.checks.scheduling_parameters import check_scheduling_parameters, open_padded_sizes
from despina.repository.config.checks.sequences import check_sequence_batching, drop_unused_entries
from despina.repository.config.checks.tensors import check_tensors, drop_repeated_tensors
from despina.repository.config.checks.warmup import check_warmup
from despina.repository.config.complete.from_graph import (
    complete_from_graph,
    is_completed_from_graph,
    lacks_inputs_or_outputs,
)
from despina.repository.config.complete.from_hook import BACKEND, HOOK, apply_hook_config
from despina.repository.config.complete.graph import Graph, read_graph
from despina.repository.config.faults import ConfigError, ConfigSource, Fault, Report
from despina.repository.config.fields import walk_fields
from despina.repository.config.parse.pbtxt import new_config, read_config
from despina.repository.config.parse.syntax import enum_hint
from despina.repository.config.to_json import to_config
from despina.repository.layout import CONFIG_FILE, ModelDirectory, list_folder
from despina.repository.versions import select_versions
from despina.schema import ConfigMessage

NO_TENSORS = "the model has no inputs and no outputs, so it refuses any request with a tensor"


@dataclass(frozen=True)
class ConfigOptions:
    """The server's settings that bear on how a config is read."""

    auto_complete: bool = True
    config_name: str = ""  # --model-config-name
    backend_directory: Path | None = None
    backend_settings: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by backend; "" is for all
    gpus: tuple[Gpu, ...] = ()
    gpu_fault: str = ""  # why there are none, on a machine that has some
    gpu_fallback: bool = False  # a model that asks for a GPU, and cannot have one, runs on the CPU
    gpus_are_elsewhere: bool = False  # so the builds of the frameworks that are installed here do not count

    def settings_for(self, backend: str) -> dict[str, str]:
        """Returns a backend's --backend-config settings, on top of those for all backends."""
        return {**self.backend_settings.get("", {}), **self.backend_settings.get(backend, {})}


@dataclass(frozen=True)
class ModelDefinition:
    """One version's config, complete and valid."""

    config: ModelConfig
    message: ConfigMessage  # the same, for the gRPC reply
    labels: dict[str, tuple[str, ...]]  # by output
    warmup_files: dict[str, Path]  # by input_data_file; a sample with batch_size 0 is unchecked, and is to be skipped
    warnings: tuple[str, ...]


@dataclass(eq=False)
class ModelDraft:
    """A model's config before its model file has been opened. `read_model` makes one; `finish` completes a version."""

    path: Path
    versions: tuple[int, ...]
    environment: EnvironmentSource | None
    gpu_is_optional: bool
    _message: ConfigMessage
    _options: ConfigOptions
    _source: ConfigSource
    _warnings: tuple[Fault, ...]

    def __post_init__(self) -> None:
        self.config = to_config(self._message)
        self.name = self.config.name
        self.backend = self.config.backend
        self.is_ensemble = is_ensemble(self._message)

    def new_report(self) -> Report:
        """Returns an empty report, so that faults that are found later can point into the config's file."""
        return Report(self._source)

    @property
    def may_be_completed(self) -> bool:
        """Whether opening the model's file can still change the config."""
        return _may_be_auto_completed(self._message, backend_of(self.config), self._options)

    def find_file(self, version: int, capability: str, report: Report) -> Path | None:
        """Returns a version's file for a GPU of that compute capability ("" for the CPU), or reports a fault."""
        return find_model_file(self._message, self.path, version, self._options.backend_directory, report, capability)

    def model_file(self, version: int, gpu: Gpu | None = None) -> Path:
        """Returns the file that a version loads on `gpu`, or on the CPU. Raises ConfigError if it is missing."""
        report = self.new_report()
        if file := self.find_file(version, gpu.compute_capability if gpu else "", report):
            return file
        raise ConfigError(report.faults)

    def finish(self, findings: Mapping[str, Any], report: Report | None = None) -> ModelDefinition:
        """Auto-completes and checks the config with what a worker found in the model's file. Raises ConfigError.

        `findings` has a backend's description of the file, or the "config" from a Python model's hook, if any, and
        whether its class is "stacked". For an ensemble, it has whether any step is "decoupled".
        """
        config = copy.deepcopy(self._message)
        report = report or Report(self._source, warnings=list(self._warnings))
        graph: Graph = {}
        if self.is_ensemble:
            config.model_transaction_policy.decoupled = findings["decoupled"]
        elif "inputs" in findings:
            backend = backend_of(self.config)
            graph, most_rows, report.file_noun = read_graph(findings), findings.get("max_batch_size"), backend.file_noun
            if self._options.auto_complete and is_completed_from_graph(config):
                report.completed_by = backend.file_noun
                complete_from_graph(config, graph, most_rows, self._options.settings_for(self.backend), report)
            check_against_graph(config, open_padded_sizes(to_config(config), graph), report)
            if most_rows and config.max_batch_size > most_rows:
                problem = f"max_batch_size is {config.max_batch_size}, but {backend.file_noun} allows only {most_rows}"
                report.fault(("max_batch_size",), f"{problem}; lower it")
        elif not backend_of(self.config).completes_config and lacks_inputs_or_outputs(config):
            report.fault((), f"the {self.backend} backend cannot tell this model's inputs and outputs; declare them")
        elif findings.get("config") is not None and (self._options.auto_complete or config.backend == LLM):
            report.completed_by = BACKEND if is_compiled(config.runtime) else HOOK
            apply_hook_config(config, findings["config"], report, report.completed_by)
            _check_enums(config, report)
            report.raise_faults()
            if config.backend == LLM and config.max_batch_size and not config.model_transaction_policy.decoupled:
                splits = config.parameters[SPLIT_BATCHES]  # so that an embedder takes any number of rows
                splits.string_value = splits.string_value or "true"
        if findings.get("stacked") is False or (findings.get("stacked") and config.model_transaction_policy.decoupled):
            support.warn_of_fields_for_whole_batches(config, report)
        if not (config.input or config.output):
            report.warn((), f"{NO_TENSORS}; declare its input and output in {CONFIG_FILE}, or with {HOOK}")
        set_default_preferred_size(config)
        labels, warmup_files = _check_completable_fields(config, self.path, report, final=True)
        if not report.faults:  # it reads the tensors, which have to be sound
            check_scheduling_parameters(to_config(config), graph, report)
        report.raise_faults()
        drop_repeated_tensors(config, report)
        drop_unused_entries(config, report)
        warnings = sorted(dict.fromkeys(report.warnings), key=lambda warning: warning.line or 0)
        return ModelDefinition(to_config(config), config, labels, warmup_files, tuple(map(str, warnings)))


def read_model(directory: ModelDirectory, options: ConfigOptions, override: ConfigMessage | None = None) -> ModelDraft:
    """Reads a model's config, or takes `override` in its place, and checks it without opening the model's file."""
    return draft_model(directory, options, *read_written_config(directory, options, override))


def read_written_config(
    directory: ModelDirectory, options: ConfigOptions, override: ConfigMessage | None = None
) -> tuple[ConfigMessage, Report]:
    """Parses the config, with no defaults. Looks at no other file, since repository agents may yet bring those."""
    if override is None:
        config, report = _parse_config_file(directory.path, options)
    else:
        config = copy.deepcopy(override)
        report = Report(ConfigSource(Path(f"the config given for {directory.name}")))
    _check_enums(config, report)
    report.raise_faults()
    return config, report


def read_through_agents(
    directory: ModelDirectory,
    options: ConfigOptions,
    override: ConfigMessage | None,
    run_agents: Callable[[ConfigMessage, Report], Path],
) -> tuple[ModelDirectory, ConfigMessage, Report]:
    """Reads the written config and, if it names repository agents, goes on in the folder that `run_agents` returns."""
    config, report = read_written_config(directory, options, override)
    if config.model_repository_agents.agents and (folder := run_agents(config, report)) != directory.path:
        directory = replace(directory, path=folder)
        if override is None and os.path.exists(folder / CONFIG_FILE):
            config, report = read_written_config(directory, options)
    return directory, config, report


def draft_model(directory: ModelDirectory, options: ConfigOptions, config: ConfigMessage, report: Report) -> ModelDraft:
    """Fills in a parsed config's name, versions, backend and instances. Raises ConfigError with every fault found."""
    environment = None if is_ensemble(config) else find_environment(config, directory.path, report)
    check_parameters(config, report)
    if directory.renamed:
        config.name = ""
    _resolve_name(config, directory.name, report)
    set_default_version_policy(config, directory.path)
    versions = select_versions(config, directory.path, report)
    check_rollout(config, directory.path, versions, report)
    demands_gpu = any(group.kind == group.KIND_GPU or group.gpus for group in config.instance_group)
    gpu_is_optional = options.gpu_fallback or not demands_gpu
    if is_ensemble(config):
        resolve_ensemble(config, report)
        support.warn_of_ignored_fields(config, report)
        check_ensemble_graph(config, report)
        _check_completable_fields(config, directory.path, report, final=True)
    else:
        _resolve_non_ensemble(config, directory, versions, options, report)
    if is_compiled(config.runtime):
        environment = None  # the parameter is the backend's to read, as Triton's Python backend does
    report.raise_faults()
    warnings = tuple(report.warnings)
    return ModelDraft(directory.path, versions, environment, gpu_is_optional, config, options, report.source, warnings)


def _resolve_non_ensemble(
    config: ConfigMessage, directory: ModelDirectory, versions: tuple[int, ...], options: ConfigOptions, report: Report
) -> None:
    """Resolves the backend, files and instance groups of a model that runs in workers, and checks its config."""
    backend = resolve_backend(config, directory, options.backend_directory, report)
    if backend is None:
        raise ConfigError(report.faults)  # what else is valid depends on the backend
    for version in () if config.cc_model_filenames else versions:  # per-GPU files are looked for later
        find_model_file(config, directory.path, version, options.backend_directory, report)
    support.warn_of_ignored_fields(config, report)
    for pinned_memory in ("input_pinned_memory", "output_pinned_memory"):
        if not config.optimization.HasField(pinned_memory):
            getattr(config.optimization, pinned_memory).enable = True  # Triton's default, which its JSON shows
    set_default_preferred_size(config)
    if options.gpus_are_elsewhere:
        backend = replace(backend, why_no_gpu=lambda: "")
    resolve_instance_groups(config, backend, options.gpus, options.gpu_fault, options.gpu_fallback, report)
    final = not _may_be_auto_completed(config, backend, options)
    _check_completable_fields(config, directory.path, report, final=final)


def _may_be_auto_completed(config: ConfigMessage, backend: KnownBackend, options: ConfigOptions) -> bool:
    return config.backend == LLM or (
        options.auto_complete and (backend.completes_config or is_completed_from_graph(config))
    )


def _parse_config_file(model: Path, options: ConfigOptions) -> tuple[ConfigMessage, Report]:
    """Parses the file that --model-config-name picks, or config.pbtxt. With neither, returns an empty config."""
    candidates = [join_inside(model / "configs", f"{options.config_name}.pbtxt")] if options.config_name else []
    for file in (*candidates, model / CONFIG_FILE):
        if os.path.lexists(file):  # a broken link is a fault, not a missing config
            config, source = read_config(file)
            return config, Report(source)
    if not options.auto_complete:
        fix = "write it, or start without --disable-auto-complete-config"
        raise ConfigError([Fault(model / CONFIG_FILE, None, f"the file is missing, and auto-complete is off; {fix}")])
    report = Report(ConfigSource(model))
    for file in list_folder(model):
        if ".pbt" in file.name.lower() or file.name.lower() in ("config.txt", "config.prototxt"):
            report.warn((), f"{quote(file.name)} is not read, so the model has no config; rename it to {CONFIG_FILE}")
    return new_config(), report


def _resolve_name(config: ConfigMessage, folder_name: str, report: Report) -> None:
    """Sets the config's name to its folder's, and reports one that differs or that clients could not type."""
    as_typed = unicodedata.normalize("NFC", folder_name)
    if as_typed != folder_name:
        problem = f"the folder's name has its accents apart from their letters, as from macOS: {folder_name!a}"
        report.warn((), f"{problem}; a client that types the name will not find it, so rename the folder")
    if config.name not in ("", folder_name):
        show = ascii if unicodedata.normalize("NFC", config.name) == as_typed else quote  # or both would look the same
        problem = f"name {show(config.name)} is not that of the model's folder, {show(folder_name)}"
        report.fault(("name",), f"{problem}; remove name, or rename the folder")
    try:
        config.name = folder_name
    except ValueError:
        if (encoding := sys.getfilesystemencoding()) == "utf-8":
            report.fault((), "the name of the model's folder is not UTF-8; rename the folder")
        else:
            report.fault((), f"the locale's {encoding.upper()} cannot spell the model's folder; set PYTHONUTF8=1")


def _check_enums(config: ConfigMessage, report: Report) -> None:
    """Reports each enum field whose number has no name, since protobuf takes any number."""
    for path, descriptor, value in walk_fields(config):
        if descriptor.enum_type and value not in descriptor.enum_type.values_by_number:
            fix = enum_hint(str(value), descriptor.enum_type)
            report.fault(path, f"{value} is not a valid {descriptor.name}; {fix}")


def _check_completable_fields(
    config: ConfigMessage, model: Path, report: Report, *, final: bool
) -> tuple[dict[str, tuple[str, ...]], dict[str, Path]]:
    """Checks all that auto-complete can change, and returns the labels and warm-up files that it came across."""
    support.check_response_cache(config, report)
    check_tensors(config, report, final=final)
    check_batching(config, report, final=final)
    check_sequence_batching(config, model, report, final=final)
    return _read_labels(config, model, report), check_warmup(config, model, report, final=final)


def _read_labels(config: ConfigMessage, model: Path, report: Report) -> dict[str, tuple[str, ...]]:
    """Returns each output's class labels. A label's line is its class, so an empty line is a class without a label."""
    labels: dict[str, tuple[str, ...]] = {}
    for index, output in enumerate(config.output):
        path = ("output", index, "label_filename")
        if not (output.label_filename and (file := report.file_inside(model, output.label_filename, path))):
            continue
        try:
            data = file.read_bytes()
        except OSError as error:
            problem = f"the labels of output {quote(output.name)} cannot be read from {file} ({error.strerror})"
            report.fault(path, f"{problem}; put the file there, with one label a line")
            continue
        try:
            text = decode(data)
        except NotText as error:  # Triton loads such a model, and its scores are still right
            report.warn(path, f"some labels will be garbled: {file}:{error.line}: {error}")
            text = decode(data, "replace")
        lines = text.split("\n")
        while lines and not lines[-1].strip():
            lines.pop()
        labels.setdefault(output.name, tuple(lines))
    return labels
