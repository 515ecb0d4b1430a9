"""Makes one model's folder: copies its files, writes its config, and tries the result as a server would."""

import asyncio
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from despina.core.config import ModelConfig
from despina.core.errors import ServingError, invalid, listing
from despina.core.limits import MIB
from despina.core.signature import Signature
from despina.engine.options import EngineOptions
from despina.repository.backends.known import LLM, PYTHON, TENSORRT
from despina.repository.config.complete.graph import Graph, GraphTensor, read_graph
from despina.repository.config.faults import ConfigError
from despina.repository.config.to_json import to_config
from despina.repository.definition import NO_TENSORS, ModelDraft, read_model
from despina.repository.layout import CONFIG_FILE, ModelDirectory
from despina.tools.check.findings import Severity
from despina.tools.check.opener import FileOpener, strip_load_step
from despina.tools.check.python.files import PythonFiles
from despina.tools.check.python.model import HOOK
from despina.tools.check.repository import check_repositories
from despina.tools.check.running import Say
from despina.tools.check.settings import CheckSettings
from despina.tools.init import config_text, example, template
from despina.tools.init.example import ExampleRequest
from despina.tools.init.sources import ModelFileSet, uncopied_files
from despina.tools.init.staging import staged_folder, strip_staging_folder

_VERSION = 1
_COPY_BYTES = 16 * MIB
_FLAGS = "give each as NAME:TYPE:SHAPE, such as --input x:FP32:-1,3,224,224 --output y:FP32:-1,1000"


@dataclass(frozen=True)
class InitRequest:
    """What the command line asks for."""

    source: ModelFileSet
    target: Path  # the model's folder
    inputs: Sequence[GraphTensor] = ()
    outputs: Sequence[GraphTensor] = ()
    max_batch_size: int | None = None


@dataclass(frozen=True)
class InitResult:
    """What was written, and a request to try it with."""

    files: list[Path]
    config: ModelConfig
    example: ExampleRequest
    was_tried: bool  # the example has run
    warnings: list[str]


async def create_model(request: InitRequest, opener: FileOpener, say: Say) -> InitResult:
    """Creates the model's folder. Raises ServingError or OSError, and then leaves nothing behind."""
    with staged_folder(request.target) as folder:
        maker = _ModelScaffolder(request, folder, opener, say)
        try:
            return await maker.make()
        except ConfigError as error:  # its lines are those of a file that the user never sees
            raise invalid(maker.with_user_paths("\n".join(fault.text for fault in error.faults))) from None
        except ServingError as error:
            raise invalid(maker.with_user_paths(strip_load_step(error.message))) from None


class _ModelScaffolder:
    """Fills the staged folder of one model."""

    def __init__(self, request: InitRequest, folder: Path, opener: FileOpener, say: Say) -> None:
        self._request = request
        self._source = request.source
        self._folder = folder
        self._version_folder = folder / str(_VERSION)
        self._opener = opener
        self._say = say
        self._server = EngineOptions(repositories=(folder.parent,)).with_visible_gpus()
        self._options = replace(self._server.config, gpus=self._server.config.gpus[:1])
        self._message = config_text.bare_config(self._source.backend, self._source.parameters)
        self._warnings: list[str] = []

    async def make(self) -> InitResult:
        """Copies the files, writes the config, and checks or runs the model, as far as its backend allows here."""
        await self._place_files()
        self._write_config()
        was_tried = False
        if self._source.backend == LLM:
            await self._check()
            sample = example.FOR_TASK.get(self._source.task, example.FOR_ANY_MODEL)
        elif self._source.backend == PYTHON:
            sample = await self._make_python()
        elif self._source.backend == TENSORRT and not self._options.gpus:
            self._declare_tensors({}, "a plan can be read only on a GPU, and this machine has none")
            await self._check()
            sample = example.for_tensors(self._signature())
        else:
            is_given = self._request.inputs and self._request.outputs
            described = {} if is_given else await self._describe_file()
            self._declare_tensors(described, "this kind of file does not record them")
            sample, was_tried = await self._try_on_zeros()
        if sample.needs_file:
            (self._folder / example.REQUEST_FILE).write_text(sample.body + "\n", "utf-8")
        for cache in list(self._folder.rglob("__pycache__")):
            shutil.rmtree(cache)
        files = sorted(path.relative_to(self._folder) for path in self._folder.rglob("*") if path.is_file())
        files = [self._request.target / file for file in files]
        warnings = [self.with_user_paths(warning) for warning in dict.fromkeys(self._warnings)]
        return InitResult(files, to_config(self._message), sample, was_tried, warnings)

    def with_user_paths(self, message: str) -> str:
        """Rewrites a message to name the user's own files in place of the hidden copies."""
        for name, original in self._source.copies.items():
            message = message.replace(str(self._version_folder / name), str(original))
        return strip_staging_folder(message)

    async def _place_files(self) -> None:
        self._version_folder.mkdir()
        for name, text in self._source.texts.items():
            (self._version_folder / name).write_text(text, "utf-8")
        for name, original in self._source.copies.items():
            self._say(f"copying {original.name}")
            (copy := self._version_folder / name).parent.mkdir(parents=True, exist_ok=True)
            with original.open("rb") as reader, copy.open("xb") as writer:
                while chunk := reader.read(_COPY_BYTES):
                    writer.write(chunk)
                    await asyncio.sleep(0)  # for Ctrl-C

    async def _make_python(self) -> ExampleRequest:
        """Writes the template or checks the user's model.py, settles its tensors, and returns an example request."""
        request = self._request
        if self._source.is_template:
            inputs, outputs = request.inputs or [template.DEFAULT_INPUT], request.outputs or [template.DEFAULT_OUTPUT]
            self._request = replace(request, inputs=inputs, outputs=outputs)
            self._declare_tensors({}, "")
            (self._version_folder / "model.py").write_text(template.render(self._signature()), "utf-8")
            return example.for_tensors(self._signature())
        await self._check()
        if left := uncopied_files(self._source):
            self._warnings.append(f"the model's code names {listing(left)}, and only imports are copied; copy that too")
        has_hook = PythonFiles(self._version_folder / "model.py", [self._version_folder]).mentions(HOOK)
        if request.inputs or request.outputs or not has_hook:
            why_unknown = "only one of the two flags is given" if has_hook else f"the model.py has no {HOOK}"
            self._declare_tensors({}, why_unknown)
            return example.for_tensors(self._signature())
        if request.max_batch_size is not None:
            raise invalid(f"{HOOK} makes this model's config; set max_batch_size there, or give --input and --output")
        config = self._read_draft().finish(await self._describe_file()).config
        return example.for_tensors(Signature.from_config(config, _VERSION), is_decoupled=config.is_decoupled)

    def _declare_tensors(self, described: dict[str, Any], why_unknown: str) -> None:
        """Writes the config from the flags' tensors, or else the file's. If neither has them, says `why_unknown`."""
        graph: Graph = read_graph(described) if "inputs" in described else {}
        for kind, tensors in (("input", self._request.inputs), ("output", self._request.outputs)):
            if tensors:
                graph[kind] = {tensor.name: tensor for tensor in tensors}
        if unknown := [f"{kind}s" for kind in ("input", "output") if kind not in graph]:
            raise invalid(f"the model's {' and '.join(unknown)} are not known, since {why_unknown}; {_FLAGS}")
        most_rows = described.get("max_batch_size")
        self._warnings += config_text.declare_tensors(self._message, graph, most_rows, self._request.max_batch_size)
        self._write_config()

    async def _describe_file(self) -> dict[str, Any]:
        self._say("reading the model's inputs and outputs")
        async with self._opener.open(self._read_draft(), _VERSION, self._options) as opened:
            return await opened.describe()

    async def _try_on_zeros(self) -> tuple[ExampleRequest, bool]:
        """Loads the model and runs it on zeros. Returns an example request, and whether it worked."""
        self._say("trying the config")
        async with self._opener.open(self._read_draft(), _VERSION, self._options) as opened:
            model = await opened.start()
            self._warnings += opened.warnings()
            try:
                size = await opened.with_timeout(example.find_working_size(model))
            except ServingError as error:
                problem = f"the model fails on inputs of zeros: {error.message}"
                if (self._request.inputs or self._request.outputs) and not await opened.describe():
                    raise invalid(f"{problem}; correct --input and --output") from None  # nothing else vouches for them
                fix = "put real values and sizes in the request"
                if self._message.max_batch_size:
                    fix += ", or if the first dimension is no batch, give --max-batch-size 0"
                self._warnings.append(f"{problem}; {fix}")
                return example.for_tensors(model.signature), False
            return example.for_tensors(model.signature, size), True

    async def _check(self) -> None:
        """Runs `despina check` on a model that is not run here. Raises its errors, and keeps its warnings."""
        (result,) = await check_repositories(CheckSettings(self._server), self._opener, lambda step: None)
        errors = []
        for finding, _, _ in result.findings:
            place = f"{finding.file}:{finding.line}: " * (finding.file.suffix == ".py" and bool(finding.line))
            text = f"{place}{finding.problem}" + f"; {finding.fix}" * bool(finding.fix)
            if finding.severity is Severity.ERROR:
                errors.append(text)
            elif finding.severity is Severity.WARNING and finding.problem != NO_TENSORS:  # they are declared next
                self._warnings.append(text)
        if errors:
            raise invalid("\n".join(errors))

    def _write_config(self) -> None:
        (self._folder / CONFIG_FILE).write_text(config_text.render(self._message), "utf-8")

    def _read_draft(self) -> ModelDraft:
        return read_model(ModelDirectory(self._folder.name, self._folder), self._options)

    def _signature(self) -> Signature:
        return Signature.from_config(to_config(self._message), _VERSION)
