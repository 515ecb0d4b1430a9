"""Opens a GGUF model's files, and reads their metadata."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from despina.backend import BackendError
from despina.core.errors import quote
from despina.runtime.backends import import_framework

CONTROL, USER_DEFINED, UNUSED = 3, 4, 5  # types of token
_END_TOKENS = ("eos", "eot", "eom")
# The converter keeps only one of a generation config's end tokens, so the others are known by their text.
_END_TEXTS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|endoftext|>", "<|im_end|>", "<end_of_turn>")


class GgufModel:
    """A model in one GGUF file, or split over several, of which the first has the metadata."""

    def __init__(self, files: Sequence[Path]) -> None:
        gguf = import_framework("gguf", extra="quantized")

        class Reader(gguf.GGUFReader):  # type: ignore[misc, name-defined]
            def __setattr__(self, name: str, value: Any) -> None:
                # It slices the file twice for each token and merge, and slices of a memmap are slow and large.
                super().__setattr__(name, np.asarray(value) if isinstance(value, np.memmap) else value)

        self.file, readers = files[0], []
        for file in files:
            try:
                readers.append(Reader(file))
            except (OSError, ValueError, IndexError, KeyError) as error:
                raise BackendError(f"{file} is not a whole GGUF file ({error}); download it again") from None
            if readers[-1].byte_order == "S":  # its quantized blocks would be read as other numbers
                fix = "download the usual one, or convert it with gguf-convert-endian"
                raise BackendError(f"{file} was written for a processor with another byte order; {fix}")
        self._fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.is_split = len(files) > 1
        self.architecture = str(self.field("general.architecture"))
        self.context: int = self.setting("context_length")
        if not self.context or self.setting("pooling_type") or self.setting("attention.causal") is False:
            problem = f"{self.file}, of the architecture {quote(self.architecture)}, is no model that generates text"
            raise BackendError(f"{problem}; only those are read from GGUF, so name the original model instead")

    def setting(self, name: str, default: Any = None) -> Any:
        """Returns one of the architecture's settings, such as `block_count`."""
        return self.field(f"{self.architecture}.{name}", default)

    @property
    def position_scaling(self) -> tuple[str, Any]:
        """The kind of scaling that the settings give the rotary embedding, or "none", and its factor."""
        factor = self.setting("rope.scaling.factor") or self.setting("rope.scale_linear") or 1.0
        kind = "none" if factor == 1 else self.setting("rope.scaling.type", "linear")
        kind = "longrope" if "rope_factors_long.weight" in self.tensors else kind
        return kind, 1.0 if kind == "none" else factor

    @functools.cached_property
    def tokens(self) -> list[tuple[str, int]]:
        """The vocabulary: each token's text and type."""
        texts = self.field("tokenizer.ggml.tokens", [])
        return [*zip(texts, self.field("tokenizer.ggml.token_type") or [1] * len(texts), strict=False)]

    def generation_config(self) -> Any:
        ends = [token for name in _END_TOKENS if (token := self.field(f"tokenizer.ggml.{name}_token_id")) is not None]
        ends += [number for number, (text, kind) in enumerate(self.tokens) if kind == CONTROL and text in _END_TEXTS]
        first = self.field("tokenizer.ggml.bos_token_id")
        return transformers.GenerationConfig(bos_token_id=first, eos_token_id=sorted({*ends}) or None)

    def field(self, name: str, default: Any = None) -> Any:
        return self._fields[name].contents() if name in self._fields else default
