"""What every task's `initialize` starts from."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path

import torch

from despina.backend import BackendError
from despina.core.config import ModelConfig
from despina.core.log import logger
from despina.runtime import scope
from despina.runtime.backends.llm.options import LlmOptions, read_options

_FOR_EVERY_TASK = ("model", "task", "runner", "convert", "revision", "download_dir", "dtype", "hf_overrides")
_NEVER_IGNORED = ("tokenizer", "tokenizer_revision", "chat_template", "quantization")


@dataclass(frozen=True)
class Instance:
    """One instance of a model: its config, its options and where it runs."""

    config: ModelConfig
    options: LlmOptions
    folder: Path  # of its model.yaml, where relative paths start
    device: torch.device
    cpus: int
    worker_model: scope.WorkerModel

    @classmethod
    def read(cls, arguments: Mapping[str, str]) -> "Instance":
        """Reads the current model's options, and the `arguments` of its `initialize`."""
        worker_model = scope.current_model()
        source, kind = worker_model.source, arguments["model_instance_kind"]
        is_on_gpu = kind == "GPU" or (kind == "MODEL" and torch.cuda.is_available())
        device = torch.device(f"cuda:{arguments['model_instance_device_id']}" if is_on_gpu else "cpu")
        config = ModelConfig.from_json(json.loads(arguments["model_config"]))
        return cls(config, read_options(source.file), source.file.parent, device, source.cpus, worker_model)

    @property
    def dtype(self) -> str:
        return self.options.dtype_on(self.device.type)

    def check_options(self, honoured: Collection[str]) -> None:
        """Checks for options that the task ignores. Warns of them, or raises BackendError if answers would differ."""
        for field in fields(self.options):
            if field.name not in (*_FOR_EVERY_TASK, *honoured) and getattr(self.options, field.name) != field.default:
                if field.name in _NEVER_IGNORED:
                    raise BackendError(f"the option {field.name} does not apply to this model's task; leave it out")
                logger.warning("the option %s has no effect on the task of %s", field.name, self.options.model)

    @contextlib.contextmanager
    def in_thread(self) -> Iterator[None]:
        """Lets a thread that the task has started compute for this instance."""
        set_threads(self.cpus)
        on_device = torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
        with scope.acting_for(self.worker_model), on_device:
            yield


def set_threads(count: int) -> None:
    """Sizes PyTorch's thread pool for the calling thread."""
    torch.get_num_threads()  # its first call on a thread would undo the next
    torch.set_num_threads(count)
