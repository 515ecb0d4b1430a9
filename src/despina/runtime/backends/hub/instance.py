"""What every task's `initialize` starts from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from despina.core.config import ModelConfig
from despina.runtime import scope
from despina.runtime.backends.llm.options import LlmOptions, read_options


@dataclass(frozen=True)
class Instance:
    """One instance of a model: its config, its options and where it runs."""

    config: ModelConfig
    options: LlmOptions
    folder: Path  # of its model.yaml, where relative paths start
    device: torch.device
    cpus: int

    @classmethod
    def read(cls, arguments: Mapping[str, str]) -> "Instance":
        """Reads the current model's options, and the `arguments` of its `initialize`."""
        source, kind = scope.current_model().source, arguments["model_instance_kind"]
        is_on_gpu = kind == "GPU" or (kind == "MODEL" and torch.cuda.is_available())
        device = torch.device(f"cuda:{arguments['model_instance_device_id']}" if is_on_gpu else "cpu")
        config = ModelConfig.from_json(json.loads(arguments["model_config"]))
        return cls(config, read_options(source.file), source.file.parent, device, source.cpus)

    @property
    def dtype(self) -> str:
        """The option `dtype`, where "auto" on a CPU is float32: few CPUs compute in 16 bits."""
        return "float32" if self.options.dtype == "auto" and self.device.type == "cpu" else self.options.dtype

    def set_threads(self) -> None:
        """Sizes PyTorch's thread pool for the calling thread."""
        torch.get_num_threads()  # its first call on a thread would undo the next
        torch.set_num_threads(self.cpus)
