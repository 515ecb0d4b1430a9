"""Runs a sentence-transformers model on many texts, in groups of similar length."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from despina.core.errors import invalid
from despina.core.log import logger
from despina.runtime.backends.hub import packed
from despina.runtime.backends.hub.instance import set_threads

Text = str | tuple[str, str]  # one to embed, or a query and a document

_GROUP_TOKENS = {"cpu": 4096, "cuda": 16384}  # padding included
_MOST_PADDING = {"cpu": 64, "cuda": 2048}  # in a group: about the tokens that another pass costs
_MOST_SHARES = 4  # with more, the threads would wait for the GIL
_MOST_IMBALANCE = 1.2  # of the largest share over the mean
_PROBES = ("one two three four five six seven eight nine ten", "a word", "and a few more words")


class LengthBatcher:
    """Sorts texts by their number of tokens, and runs them with little padding or, where it can, with none."""

    def __init__(self, model: Any, output: str, takes_pairs: bool, group_tokens: int | None, cpus: int) -> None:
        """Takes the quickest way to batch in which a few texts give the same `output` as each does alone."""
        self._model, self._output, self._device = model, output, model.device
        self._group_tokens, self._most_padding = 0, math.inf
        self._cpus = cpus
        self._pool: ThreadPoolExecutor | None = None
        probes: list[Text] = [(text, text) if takes_pairs else text for text in _PROBES]
        alone = torch.cat([self.run([probe])[0] for probe in probes])
        self._group_tokens = group_tokens or _GROUP_TOKENS[self._device.type]
        if self._device.type == "cpu" and packed.pack(model.transformers_model):
            if self._gives(probes, alone):
                self.method = "in batches without padding"
                if 1 < cpus <= _MOST_SHARES:
                    self._pool = ThreadPoolExecutor(cpus, "encoder", set_threads, (1,))
                return
            packed.unpack(model.transformers_model)
        if self._gives(probes, alone):
            self.method, self._most_padding = "in batches by length", _MOST_PADDING[self._device.type]
        else:
            self.method, self._group_tokens = "one at a time, since padding changes its answers", 0

    @torch.inference_mode()
    def run(self, texts: Sequence[Text], **settings: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each text's output, in FP32 on the CPU, and its number of tokens. `settings` are for `preprocess`."""
        features = self._model.preprocess(list(texts), **settings)
        mask = features.get("attention_mask")
        if mask is None:  # static embeddings, which lie end to end
            ends = torch.tensor([len(features.get("input_ids", ()))])
            starts = features.get("offsets", ends.expand(len(texts)))
            return self._forward(features), starts.diff(append=ends)
        lengths = mask.sum(1)
        if not lengths.all():
            raise invalid("a text has no tokens, and this model adds none of its own; send no empty text")
        if (most := settings.get("max_length")) and lengths.max() > most:
            raise invalid(f"truncate_prompt_tokens is {most}, which is fewer than the model's own tokens; raise it")
        counts = lengths.tolist()
        order = sorted(range(len(counts)), key=counts.__getitem__)
        run_rows = functools.partial(self._run_rows, features, counts)
        # A core for each share needs no barrier after each operation, at which all would wait for an interrupted one.
        if self._pool and (shares := _even_shares(order, counts, self._cpus)):
            order, outputs = [row for share in shares for row in share], torch.cat([*self._pool.map(run_rows, shares)])
        else:
            outputs = run_rows(order)
        return outputs[torch.tensor(order).argsort()], lengths

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()

    @torch.inference_mode()
    def _run_rows(self, features: Mapping[str, Any], lengths: Sequence[int], rows: list[int]) -> torch.Tensor:
        """Returns the outputs of some `rows`, which are in ascending order of length."""
        groups = self._groups([lengths[row] for row in rows])
        return torch.cat([self._forward(_select(features, rows[group])) for group in groups])

    def _groups(self, lengths: Sequence[int]) -> Iterator[slice]:
        """Cuts ascending `lengths` where a group would get too many tokens or too much padding."""
        start = tokens = 0
        for index, length in enumerate(lengths):
            padded = (index - start + 1) * length
            if index > start and (padded > self._group_tokens or padded - tokens - length > self._most_padding):
                yield slice(start, index)
                start, tokens = index, 0
            tokens += length
        yield slice(start, None)

    def _forward(self, features: Mapping[str, Any]) -> torch.Tensor:
        moved = {name: each.to(self._device) if torch.is_tensor(each) else each for name, each in features.items()}
        output: torch.Tensor = self._model(moved)[self._output]
        return output.float().cpu().reshape(len(output), -1)

    def _gives(self, texts: Sequence[Text], expected: torch.Tensor) -> bool:
        tolerance = 1e-4 if self._model.dtype == torch.float32 else 5e-2
        try:
            return bool((self.run(texts)[0] - expected).abs().max() <= tolerance * expected.abs().max())
        except Exception as error:
            logger.debug("the model cannot run a batch in this way: %r", error)
            return False


def _even_shares(order: Sequence[int], lengths: Sequence[int], count: int) -> list[list[int]] | None:
    """Deals the rows, which `order` has by ascending length, into `count` shares of about equal tokens, if it can."""
    shares: list[list[int]] = [[] for _ in range(count)]
    tokens = [0] * count
    for row in reversed(order):
        lightest = tokens.index(min(tokens))
        shares[lightest].append(row)
        tokens[lightest] += lengths[row]
    is_even = all(tokens) and max(tokens) <= _MOST_IMBALANCE * sum(tokens) / count
    return [share[::-1] for share in shares] if is_even else None


def _select(features: Mapping[str, Any], rows: list[int]) -> dict[str, Any]:
    """Returns some rows of a padded batch, without the columns that are padding in all of them."""
    mask = features["attention_mask"]
    columns = mask[rows].any(0)
    return {
        name: each[rows][:, columns] if torch.is_tensor(each) and each.shape[:2] == mask.shape else each
        for name, each in features.items()
    }
