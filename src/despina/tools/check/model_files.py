"""Checks each version of a model against its file."""

import copy
import re
from dataclasses import replace
from pathlib import Path

from despina.core.errors import ServingError, counted, quote
from despina.core.parameters import EXECUTION_ENV_PATH
from despina.repository.backends.known import LLM, ONNX, TENSORRT, is_compiled
from despina.repository.backends.resolve import RUNTIME, backend_of
from despina.repository.config.checks.support import warn_of_fields_for_whole_batches
from despina.repository.config.faults import ConfigError, Fault
from despina.repository.config.fields import FieldPath, MapKey
from despina.repository.definition import NO_TENSORS, ConfigOptions, ModelDraft, draft_model
from despina.repository.layout import versions_in
from despina.tools.check.accelerators import check_gpu_accelerators
from despina.tools.check.checked_model import FIX_ERRORS, CheckedModel
from despina.tools.check.findings import Severity
from despina.tools.check.language_model import check_language_model
from despina.tools.check.opener import FileOpener, strip_load_step
from despina.tools.check.python import model
from despina.tools.check.python.environment import ask_environment
from despina.tools.check.python.files import PythonFiles
from despina.tools.check.running import Say
from despina.tools.check.settings import CheckSettings
from despina.workers.process import Interpreter

# How frameworks refuse, on a CPU, a file that is sound on a GPU.
_ONLY_ON_GPU = re.compile(
    r"NOT_IMPLEMENTED|not implemented for|not a registered function/op|compiled for cuda|\bCUDA\b|NVIDIA|libcu"
)
_IMPORT = "check with --import-python"
_ON_GPU = "check on a machine that has one"
_STATE_TASK = "write the model's `task` in its model.yaml"
_LFS_POINTER = "only a pointer of Git LFS; run git lfs pull"
_ENVIRONMENT = ("parameters", MapKey(EXECUTION_ENV_PATH))
_PLACE_IN_CODE = re.compile(r" \(([^()/]+\.py), line ([0-9]+)\)")


class FileChecker:
    """Checks the files of models that are not ensembles, and adds what it finds to each model's findings."""

    def __init__(self, settings: CheckSettings, opener: FileOpener, say: Say, model_names: list[str]) -> None:
        self._settings = settings
        self._opener = opener
        self._say = say
        self._model_names = model_names

    async def check(self, checked: CheckedModel) -> None:
        """Checks each version: reads Python code, and opens other files in a worker where this machine can."""
        if checked.draft is None:
            for version in versions_in(checked.directory.path)[-1:]:  # its code can be read all the same
                if (code := checked.directory.path / str(version) / RUNTIME).is_file():
                    await self._check_code(checked, version, code, None)
            return
        self._note_missing_gpu(checked)
        python = await self._check_environment(checked)
        for version in checked.draft.versions:
            file = self._find_file(checked, version)
            if file is None:
                self._finish_unopened(checked, version)
            elif checked.runs_own_code:
                await self._check_python(checked, version, file, python)
            elif is_compiled(checked.draft.config.runtime):
                await self._check_compiled(checked, version, file)
            elif checked.draft.environment and not python:
                self._finish_unopened(checked, version)
            elif checked.draft.backend == TENSORRT and not self._settings.server.config.gpus:
                checked.findings.note(Fault(file, None, f"the plan is not opened, since that takes a GPU; {_ON_GPU}"))
                self._finish_unopened(checked, version, _ON_GPU)
            elif checked.draft.backend == LLM and not check_language_model(checked, file):
                self._finish_unopened(checked, version, FIX_ERRORS if checked.findings.has_errors else _STATE_TASK)
            else:
                if checked.draft.backend == ONNX:
                    check_gpu_accelerators(checked, file)
                await self._open_in_worker(checked, version, file)

    async def _check_environment(self, checked: CheckedModel) -> Interpreter | None:
        """Returns the Python of the model's own environment, if any. Reports one that the server would refuse."""
        assert checked.draft
        if not (environment := checked.draft.environment):
            return None
        self._say(f"preparing the environment of {checked.draft.name}")
        try:
            return await self._opener.interpreter_of(environment)
        except ServingError as error:
            text = f"{environment} is {_LFS_POINTER}" if is_lfs_pointer(environment.path) else error.message
            checked.findings.error(checked.fault_at(_ENVIRONMENT, text), fix="pack the environment again")
            return None

    def _note_missing_gpu(self, checked: CheckedModel) -> None:
        """Reports that the model wants GPUs which this machine lacks, or which its framework cannot use."""
        assert checked.draft
        groups = checked.draft.config.instance_group
        needed = max((id + 1 for group in groups if group.kind == "KIND_GPU" for id in group.gpus), default=0)
        if self._settings.gpus is not None or not needed:
            return
        if needed > (here := len(self._settings.server.config.gpus)):
            problem = f"the model needs {counted(needed, 'GPU')}, and this machine has {here or 'none'}"
            fix = "to check it for a certain machine, give --gpus N"
            checked.findings.note(checked.fault_at(("instance_group",), f"{problem}; {fix}"))
        elif not checked.draft.environment and (fix := backend_of(checked.draft.config).why_no_gpu()):
            problem = "the framework that is installed here cannot use this machine's GPUs"
            checked.findings.warning(checked.fault_at(("instance_group",), f"{problem}; to serve here, {fix}"))

    def _find_file(self, checked: CheckedModel, version: int) -> Path | None:
        """Returns a version's model file, and reports those that are missing, for each compute capability."""
        assert checked.draft
        reports = {capability: checked.new_report() for capability in ("", *sorted(checked.written.cc_model_filenames))}
        files = [checked.draft.find_file(version, capability, report) for capability, report in reports.items()]
        on_cpu = any(group.kind != "KIND_GPU" for group in checked.draft.config.instance_group)
        # Which of the others is needed depends on the GPU.
        if on_cpu or not any(files):
            checked.findings.add_report(reports[""])
        for capability in sorted(reports.keys() - {""}):
            checked.findings.warning(*reports[capability].faults)
        return next(filter(None, files), None)

    async def _check_code(
        self, checked: CheckedModel, version: int, file: Path, python: Interpreter | None
    ) -> PythonFiles:
        """Parses a version's Python files, and reports their faults, but for those of the model's class."""
        folder = checked.directory.path
        own = [folder / str(version), folder]
        files = PythonFiles(file, own if file.is_relative_to(own[0]) else [file.parent, *own])
        facts = await ask_environment(python, files) if python else None
        model.check_code(files, checked.draft, facts, self._settings.server.gpu_isolation, checked.findings)
        checked.findings.warning(*model.unknown_callees(files, self._model_names))
        return files

    async def _check_python(self, checked: CheckedModel, version: int, file: Path, python: Interpreter | None) -> None:
        """Checks a Python model's code and class, and imports it only under --import-python."""
        assert checked.draft
        files, config = await self._check_code(checked, version, file, python), checked.draft.config
        auto_complete = self._settings.server.config.auto_complete
        has_class = backend_of(config).is_python  # rather than a PyTorch module
        if has_class:
            model.check_class(files, config, auto_complete, checked.findings)
        is_broken = any(each.file.suffix == ".py" and each.severity is Severity.ERROR for each in checked.findings)
        is_stacked = model.may_have_method(files, model.STACKED)
        if self._settings.import_python and not is_broken and (python or not checked.draft.environment):
            await self._open_in_worker(checked, version, file)
        elif has_class and auto_complete and model.may_have_method(files, model.HOOK):
            if files.mentions(model.HOOK) and not is_broken:
                problem = f"{model.HOOK} is not run, so the config is checked only as far as it is written"
                checked.findings.note(Fault(file, None, f"{problem}; to run it, {_IMPORT}"))
            elif not (is_broken or config.input or config.output):
                fix = f"declare its input and output or, if its class inherits {model.HOOK}, {_IMPORT}"
                checked.findings.warning(checked.fault_at((), f"{NO_TENSORS}; {fix}"))
            if not is_stacked:
                warn_of_fields_for_whole_batches(checked.written, report := checked.new_report())
                checked.findings.add_report(report)
            checked.mark_tensors_unknown(version, FIX_ERRORS if is_broken else _IMPORT)
        else:
            checked.finish_version(version, {"stacked": is_stacked} if has_class else {})
        signature = checked.versions[version].signature  # empty if its tensors are unknown
        if has_class and signature.outputs and not signature.inputs and model.reads_inputs(files):
            problem = "the model's code reads inputs, but none is declared, so it refuses any request with a tensor"
            checked.findings.warning(checked.fault_at(("input",), f"{problem}; declare each in input"))

    async def _check_compiled(self, checked: CheckedModel, version: int, library: Path) -> None:
        """Opens a model with its compiled backend under --import-python, since that runs the repository's code too."""
        assert checked.draft
        if self._settings.import_python:
            await self._open_in_worker(checked, version, library)
            return
        checked.findings.note(Fault(library, None, f"the compiled backend is not run; to run it, {_IMPORT}"))
        if checked.draft.config.input and checked.draft.config.output:
            checked.finish_version(version, {})
        else:
            self._finish_unopened(checked, version, _IMPORT)

    def _finish_unopened(self, checked: CheckedModel, version: int, remedy: str = FIX_ERRORS) -> None:
        """Checks the config as written or, if the unopened file could add to it, marks its tensors unknown."""
        assert checked.draft
        if checked.draft.may_be_completed:
            checked.mark_tensors_unknown(version, remedy)
        else:
            checked.finish_version(version, {})

    async def _open_in_worker(self, checked: CheckedModel, version: int, file: Path) -> None:
        """Opens the file in a worker, checks the config against it, and loads the model unless it is Python."""
        assert checked.draft
        self._say(f"opening {checked.draft.name}, version {version}")
        wants_gpu = any(group.kind != "KIND_CPU" for group in checked.draft.config.instance_group)
        moved_to_cpu = wants_gpu and checked.draft.backend != TENSORRT
        warnings: list[str] = []
        try:
            draft, options = self._draft_for_this_machine(checked, version, file, moved_to_cpu)
            async with self._opener.open(draft, version, options) as opened:
                try:
                    checked.finish_version(version, await opened.describe())
                    # A Python model's or a compiled backend's initialize may download, train or call others.
                    if not (checked.findings.has_errors or backend_of(draft.config).completes_config):
                        await opened.start()
                finally:
                    warnings = opened.warnings()
                    for message in opened.unread_parameters():
                        checked.findings.note(_locate_message(checked, file, message))
        except ConfigError as error:
            checked.findings.error(*error.faults)
        except ServingError as error:
            self._report_failure(checked, file, strip_load_step(error.message), moved_to_cpu)
        for warning in warnings:
            if not (moved_to_cpu and "on the CPU" in warning):
                checked.findings.warning(_locate_message(checked, file, warning))
        if version not in checked.versions:
            self._finish_unopened(checked, version, FIX_ERRORS if checked.findings.has_errors else _ON_GPU)

    def _report_failure(self, checked: CheckedModel, file: Path, message: str, moved_to_cpu: bool) -> None:
        """Reports why a file did not open: as a note if it only needs a GPU, and otherwise as an error."""
        if moved_to_cpu and _ONLY_ON_GPU.search(message):
            reason = " ".join(message.partition("; ")[0].split())
            checked.findings.note(Fault(file, None, f"the file does not open without a GPU ({reason}); {_ON_GPU}"))
        elif is_lfs_pointer(file):
            checked.findings.error(Fault(file, None, f"the file is {_LFS_POINTER}"))
        else:
            fix = "correct the code" if checked.runs_own_code else "check that the file is whole, or export it again"
            fix = "correct the sample, or remove it" if message.startswith("warm-up") else fix
            message = re.sub(r"(not installed|torchvision): (pip install|add it)", r"\1; \2", message)
            checked.findings.error(_locate_message(checked, file, message), fix=fix)

    def _draft_for_this_machine(
        self, checked: CheckedModel, version: int, file: Path, moved_to_cpu: bool
    ) -> tuple[ModelDraft, ConfigOptions]:
        """Returns the model with the fewest instances: one on the CPU or, for TensorRT, on the first GPU."""
        assert checked.draft
        config, options = copy.deepcopy(checked.written), self._settings.server.config
        config.ClearField("instance_group")
        if checked.draft.backend == TENSORRT:
            profiles = (profile for group in checked.written.instance_group for profile in group.profile or ["0"])
            config.instance_group.add(count=1, kind="KIND_GPU", gpus=[0], profile=list(dict.fromkeys(profiles)))
        else:
            options = replace(options, gpus=())
            config.instance_group.add(count=1, kind="KIND_CPU")
            if config.cc_model_filenames and file.is_relative_to(folder := checked.draft.path / str(version)):
                config.backend, config.default_model_filename = checked.draft.backend, str(file.relative_to(folder))
        if moved_to_cpu:
            config.ClearField("model_warmup")  # it may take minutes there, or need the GPU's types
        return draft_model(checked.directory, options, config, checked.new_report()), options


def _locate_message(checked: CheckedModel, file: Path, message: str) -> Fault:
    """Gives a worker's message a file and line, by the code or the config field that it names."""
    if (in_code := _PLACE_IN_CODE.search(message)) and (file.parent / in_code[1]).is_file():
        return Fault(file.parent / in_code[1], int(in_code[2]), message.replace(in_code[0], ""))
    config = checked.written
    named: dict[str, FieldPath] = {
        **{f"warm-up sample {quote(each.name)}": ("model_warmup", at) for at, each in enumerate(config.model_warmup)},
        **{f"parameter {quote(key)}": ("parameters", MapKey(key)) for key in config.parameters},
        **{f"input {quote(each.name)}": ("input", at) for at, each in enumerate(config.input)},
        **{f"output {quote(each.name)}": ("output", at) for at, each in enumerate(config.output)},
        "the environment ": _ENVIRONMENT,
        "the config has no input": ("input",),
        "_execution_accelerator ": ("optimization",),
        **{name: (name,) for name in ("max_batch_size", "model_operations")},
    }
    path = next((path for words, path in named.items() if words in message), None)
    return checked.fault_at(path, message) if path else Fault(file, None, message)


def is_lfs_pointer(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return stream.read(64).startswith(b"version https://git-lfs.")
    except OSError:
        return False
