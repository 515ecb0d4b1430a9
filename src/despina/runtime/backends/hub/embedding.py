"""The task of embedding text, as `SentenceTransformer.encode` does."""

from collections.abc import Sequence
from pathlib import Path

import torch

from despina.backend import BackendError
from despina.core.errors import invalid, quote
from despina.core.log import logger
from despina.runtime.backends.hub.encoder import EncoderTask, Row
from despina.runtime.backends.hub.instance import Instance
from despina.runtime.backends.llm.hub import read_json


class Embedding(EncoderTask):
    """Gives a vector for each text."""

    library_class, library_output = "SentenceTransformer", "sentence_embedding"
    texts, counts, output = ("text",), ("dimensions",), ("embedding", -1)

    def _prepare(self, instance: Instance, source: Path) -> None:
        model, name = self._model, instance.options.model
        try:
            self._size = len(model.encode("a word", show_progress_bar=False))
        except KeyError:
            raise BackendError(
                f"{quote(name)} gives no vector for a whole text; save it with a Pooling module"
            ) from None
        self._is_normalized = type(model[-1]).__name__ == "Normalize"
        config = read_json(source / "config.json", dict) | dict(instance.options.hf_overrides or {})
        every_size = range(1, self._size) if config.get("is_matryoshka") else ()
        self._shorter_sizes = config.get("matryoshka_dimensions") or every_size
        if not isinstance(self._shorter_sizes, list | tuple | range):
            raise BackendError(f"matryoshka_dimensions must be a list of sizes, got {quote(self._shorter_sizes)}")
        if not (source / "modules.json").is_file():
            mode = getattr(model[-1], "pooling_mode", "the model's own")
            logger.warning("%s has no modules.json, so it gets %s pooling, as in sentence-transformers", name, mode)

    def _check(self, rows: Sequence[Row]) -> None:
        size, *others = {row.get("dimensions", self._size) for row in rows}
        if others:
            raise invalid("'dimensions' must be the same in every row of a request")
        if size == self._size or (size < self._size and size in self._shorter_sizes):
            return
        if isinstance(self._shorter_sizes, list):
            raise invalid(f"'dimensions' must be one of {self._shorter_sizes}, got {size}")
        problem = f"'dimensions' is {size}, but this model gives {self._size}"
        if size > self._size:
            raise invalid(problem)
        fix = "if it was trained so, write `hf_overrides: {is_matryoshka: true}` in its model.yaml"
        raise invalid(f"{problem}, and its config does not say that they can be cut short; {fix}")

    def _text_of(self, row: Row) -> str:
        return self._clip(row["text"])

    def _finish(self, outputs: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
        size = rows[0].get("dimensions", self._size)
        if size < self._size and self._is_normalized:
            return torch.nn.functional.normalize(outputs[:, :size])
        return outputs[:, :size]
