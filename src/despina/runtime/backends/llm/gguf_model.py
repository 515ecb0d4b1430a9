"""Opens a GGUF model's files, and makes its tokenizer and generation config from their metadata."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from despina.backend import BackendError
from despina.core.errors import quote
from despina.runtime.backends import import_framework

_END_TOKENS = ("eos", "eot", "eom")


class GgufModel:
    """A model in one GGUF file, or split over several, of which the first has the metadata."""

    def __init__(self, files: Sequence[Path]) -> None:
        gguf = import_framework("gguf", extra="quantized")
        self.file, readers = files[0], []
        for file in files:
            try:
                readers.append(gguf.GGUFReader(file))
            except (OSError, ValueError, IndexError, KeyError) as error:
                raise BackendError(f"{file} is not a whole GGUF file ({error}); download it again") from None
        self._fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.is_split = len(files) > 1
        self.architecture = str(self._field("general.architecture"))
        self.context: int = self.setting("context_length")
        if not self.context or self.setting("pooling_type") or self.setting("attention.causal") is False:
            problem = f"{self.file}, of the architecture {quote(self.architecture)}, is no model that generates text"
            raise BackendError(f"{problem}; only those are read from GGUF, so name the original model instead")

    def setting(self, name: str, default: Any = None) -> Any:
        """Returns one of the architecture's settings, such as `block_count`."""
        return self._field(f"{self.architecture}.{name}", default)

    def generation_config(self) -> Any:
        ends = [token for name in _END_TOKENS if (token := self._field(f"tokenizer.ggml.{name}_token_id")) is not None]
        first = self._field("tokenizer.ggml.bos_token_id")
        return transformers.GenerationConfig(bos_token_id=first, eos_token_id=ends or None)

    def tokenizer(self) -> Any:
        try:
            return transformers.PreTrainedTokenizerFast.from_pretrained(self.file.parent, gguf_file=self.file.name)
        except (OSError, ValueError, KeyError) as error:
            fix = "name the original model in the option `tokenizer`"
            raise BackendError(f"transformers cannot read the tokenizer in {self.file}: {error}; {fix}") from None

    def _field(self, name: str, default: Any = None) -> Any:
        return self._fields[name].contents() if name in self._fields else default
