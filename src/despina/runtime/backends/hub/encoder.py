"""What embedders and cross-encoders share: their config, and running a batch of requests."""

import abc
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from despina.core.errors import Code, ServingError, invalid, listing, quote
from despina.core.log import logger
from despina.runtime import scope
from despina.runtime.backends.hub.batching import LengthBatcher, Text
from despina.runtime.backends.hub.clipping import clip_unseen
from despina.runtime.backends.hub.encoder_loading import load_encoder, locate_encoder, settle_max_length
from despina.runtime.backends.hub.instance import Instance, set_threads
from despina.runtime.backends.llm.options import read_options
from despina.runtime.backends.pytorch import heap
from despina.runtime.failures import report_exception
from despina.runtime.gpu import driver
from despina.runtime.pb_utils.errors import TritonError
from despina.runtime.pb_utils.model_config import ModelConfig
from despina.runtime.pb_utils.request import InferenceRequest
from despina.runtime.pb_utils.response import InferenceResponse
from despina.runtime.pb_utils.tensor import Tensor

Row = Mapping[str, Any]  # one row of a request: its value of each input that was sent

_SETTINGS = {"prompt_name": "STRING", "truncate_prompt_tokens": "INT32"}


class _Job(NamedTuple):
    """One row, ready to run. Those with the same prompt and length limit are tokenized together."""

    text: Text
    prompt: str | None
    max_length: int | None


class EncoderTask(abc.ABC):
    """Serves a sentence-transformers model. A subclass says what its texts are, and what becomes of its output."""

    library_class: ClassVar[str]
    library_output: ClassVar[str]
    texts: ClassVar[tuple[str, ...]]  # the required inputs
    counts: ClassVar[tuple[str, ...]]  # its own optional inputs
    output: ClassVar[tuple[str, int]]  # the name and the size

    def complete_config(self, config: ModelConfig) -> ModelConfig:
        """Declares the tensors and turns dynamic batching on. A max_batch_size in config.pbtxt stays."""
        optional = _SETTINGS | dict.fromkeys(self.counts, "INT32")
        for name, kind in (dict.fromkeys(self.texts, "STRING") | optional).items():
            config.add_input({"name": name, "data_type": f"TYPE_{kind}", "dims": [1], "optional": name in optional})
        config.add_output({"name": self.output[0], "data_type": "TYPE_FP32", "dims": [self.output[1]]})
        config.add_output({"name": "num_input_tokens", "data_type": "TYPE_UINT32", "dims": [1]})
        if not config.as_dict().get("max_batch_size"):
            config.set_max_batch_size(read_options(scope.current_model().source.file, warns=False).max_num_seqs)
        config.set_dynamic_batching()
        config.set_model_transaction_policy({"decoupled": False})
        return config

    def initialize(self, arguments: Mapping[str, str]) -> None:
        instance = Instance.read(arguments)
        options, source = instance.options, locate_encoder(instance)
        set_threads(instance.cpus)
        self._model = model = load_encoder(self.library_class, instance, source)
        self._prepare(instance, source)
        self._max_length = settle_max_length(model, options.max_model_len)
        takes_pairs, group_tokens = len(self.texts) == 2, options.max_num_batched_tokens
        self._batcher = LengthBatcher(model, self.library_output, takes_pairs, group_tokens, instance.cpus)
        if instance.device.type == "cpu":
            heap.keep_freed_memory()
        logger.info(
            "%s in %s on %s: texts of %s tokens, %s",
            *(options.model, str(model.dtype).removeprefix("torch."), instance.device),
            *(f"up to {self._max_length}" if self._max_length else "any number of", self._batcher.method),
        )

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        """Runs the rows of all requests together. If that fails, runs each request alone."""
        responses: dict[int, InferenceResponse] = {}
        accepted: dict[int, tuple[list[Row], list[_Job]]] = {}
        for index, request in enumerate(requests):
            try:
                rows = _read_rows(request)
                self._check(rows)
                accepted[index] = rows, [*map(self._job_for, rows)]
            except Exception as error:
                responses[index] = _error_response(error)
        responses |= zip(accepted, self._respond([*accepted.values()]), strict=True)
        return [responses[index] for index in range(len(requests))]

    def finalize(self) -> None:
        self._batcher.close()
        del self._model, self._batcher  # a worker group's process lives on

    @abc.abstractmethod
    def _prepare(self, instance: Instance, source: Path) -> None:
        """Checks that the loaded model is fit for the task, and reads what else the task needs."""

    def _check(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """Checks that the rows of a request can be served. Raises ServingError."""

    @abc.abstractmethod
    def _text_of(self, row: Row) -> Text: ...

    @abc.abstractmethod
    def _finish(self, outputs: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
        """Turns what the model gives for a request's rows into its output."""

    def _clip(self, text: str) -> str:
        return clip_unseen(getattr(self._model, "tokenizer", None), text, self._max_length)

    def _job_for(self, row: Row) -> _Job:
        prompts, name = self._model.prompts, row.get("prompt_name", self._model.default_prompt_name)
        if name is not None and name not in prompts:
            raise invalid(f"the model has no prompt named {quote(name)}; it has {listing(prompts)}")
        max_length = row.get("truncate_prompt_tokens")
        if max_length and not self._max_length:
            raise invalid("this model truncates no text; leave truncate_prompt_tokens out")
        is_shorter = max_length and max_length < self._max_length
        return _Job(self._text_of(row), prompts.get(name), max_length if is_shorter else None)

    def _respond(self, requests: Sequence[tuple[list[Row], list[_Job]]]) -> list[InferenceResponse]:
        try:
            results = iter(self._run([job for _, jobs in requests for job in jobs]))
            return [self._response(rows, [next(results) for _ in rows]) for rows, _ in requests]
        except Exception as error:
            if fault := driver.sticky_error():
                raise ServingError(Code.INTERNAL, f"the GPU cannot be used any more: {fault}") from error
            if len(requests) == 1:
                return [_error_response(error)]
        return [self._respond([request])[0] for request in requests]

    def _run(self, jobs: Sequence[_Job]) -> list[tuple[torch.Tensor, int]]:
        """Returns each job's output and its number of tokens."""
        alike: dict[tuple[str | None, int | None], list[int]] = defaultdict(list)
        for index, job in enumerate(jobs):
            alike[job.prompt, job.max_length].append(index)
        results: dict[int, tuple[torch.Tensor, int]] = {}
        for (prompt, max_length), indices in alike.items():
            settings = {"max_length": max_length} if max_length else {}
            outputs, tokens = self._batcher.run([jobs[index].text for index in indices], prompt=prompt, **settings)
            results |= zip(indices, zip(outputs, tokens.tolist(), strict=True), strict=True)
        return [results[index] for index in range(len(jobs))]

    @torch.inference_mode()
    def _response(self, rows: Sequence[Row], results: Sequence[tuple[torch.Tensor, int]]) -> InferenceResponse:
        outputs, tokens = zip(*results, strict=True)
        output = Tensor(self.output[0], self._finish(torch.stack(outputs), rows).contiguous().numpy())
        return InferenceResponse([output, Tensor("num_input_tokens", np.array(tokens, np.uint32)[:, None])])


def _read_rows(request: InferenceRequest) -> list[Row]:
    """Returns a request's rows. Raises ServingError for a text that is not UTF-8, or a count below 1."""
    columns: dict[str, list[Any]] = {}
    for tensor in request.inputs():
        name, array = tensor.name(), tensor.as_numpy().ravel()
        try:
            columns[name] = [each.decode() for each in array] if array.dtype == object else array.tolist()
        except UnicodeDecodeError as error:
            raise invalid(f"input {quote(name)} must be text in UTF-8, and its byte {error.start} is not") from None
        if array.dtype != object and array.min() < 1:
            raise invalid(f"input {quote(name)} must be at least 1, got {array.min()}")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _error_response(error: Exception) -> InferenceResponse:
    reported = report_exception(error, "the model failed")
    return InferenceResponse(error=TritonError(reported.message, reported.code))
