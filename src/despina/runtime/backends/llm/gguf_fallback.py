"""Completes or refuses a GGUF model that transformers loads, since it passes over what it does not know in a file."""

from typing import Any

import torch

from despina.backend import BackendError
from despina.runtime.backends.llm.gguf_model import GgufModel

_FREQUENCIES = ("inv_freq", "full_attention_inv_freq")  # Gemma 3 does not scale those of its sliding layers


def unreadable(model: GgufModel, part: str) -> BackendError:
    return BackendError(f"transformers cannot read {part} from {model.file}; name the original model instead")


def restore_position_scaling(loaded: Any, model: GgufModel) -> None:
    """Scales the rotary embedding as the file says, unless transformers has. Raises BackendError if it cannot."""
    kind, divisor = model.position_scaling
    if model.architecture == "llama" and (stored := model.tensors.get("rope_freqs.weight")):  # Llama 3's
        kind, divisor = "linear" if kind == "none" else kind, divisor * torch.tensor(stored.data)
    if kind == "none" or repr(kind) in str(getattr(loaded.config.get_text_config(), "rope_parameters", "")):
        return
    frequencies = [each for name, each in loaded.named_buffers() if name.rpartition(".")[2] in _FREQUENCIES]
    if kind != "linear" or not frequencies:
        raise unreadable(model, f"the {kind} scaling of positions")
    for each in frequencies:
        each.div_(divisor)
