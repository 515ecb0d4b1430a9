"""The task of scoring a document for a query, as `CrossEncoder.predict` does."""

from collections.abc import Sequence
from pathlib import Path

import torch

from despina.backend import BackendError
from despina.core.errors import quote
from despina.runtime.backends.hub.clipping import clip
from despina.runtime.backends.hub.detection import lacking_task
from despina.runtime.backends.hub.encoder import EncoderTask, Row
from despina.runtime.backends.hub.instance import Instance
from despina.runtime.backends.llm.hub import read_json

_LIMITS = {"query": "max_tokens_per_query", "document": "max_tokens_per_doc"}


class Scoring(EncoderTask):
    """Gives a score for each pair of a query and a document."""

    library_class, library_output = "CrossEncoder", "scores"
    texts, counts, output = tuple(_LIMITS), tuple(_LIMITS.values()), ("score", 1)

    def _prepare(self, instance: Instance, source: Path) -> None:
        name = instance.options.model
        saved_as = read_json(source / "config_sentence_transformers.json", dict).get("model_type")
        architecture = (read_json(source / "config.json", dict).get("architectures") or [""])[0]
        if saved_as != "CrossEncoder" and not architecture.endswith(("ForSequenceClassification", "ForCausalLM")):
            # The library would give it a head of random weights.
            raise BackendError(f"{quote(name)} is no cross-encoder: it has no head that scores; leave `task` out")
        if (labels := self._model.num_labels) != 1:
            advice = "serve it from a model.py that calls sentence_transformers.CrossEncoder"
            raise lacking_task(name, f"classification into {labels} labels", advice)

    def _text_of(self, row: Row) -> tuple[str, str]:
        query, document = (self._limited(row[name], row.get(limit)) for name, limit in _LIMITS.items())
        return query, document

    def _limited(self, text: str, tokens: int | None) -> str:
        text = self._clip(text)
        return clip(self._model.tokenizer, text, tokens) if tokens else text

    def _finish(self, outputs: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
        scores: torch.Tensor = self._model.activation_fn(outputs)
        return scores
