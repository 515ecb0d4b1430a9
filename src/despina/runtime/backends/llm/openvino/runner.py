"""Runs a step on OpenVINO, with the keys and values of all sequences in one pool of blocks."""

import heapq
import itertools
import mmap
import sys
import threading
from typing import Any

import numpy as np
import torch

from despina.backend import BackendError
from despina.core.limits import MIB
from despina.runtime.backends.llm.openvino.compiling import CompiledGraph
from despina.runtime.backends.llm.openvino.decoder import Decoder
from despina.runtime.backends.llm.openvino.graph import build_graph
from despina.runtime.backends.llm.runner import Step, flatten_step
from despina.runtime.backends.llm.scheduler import CACHE_BLOCK_TOKENS, StepLimits, TokenSequence

_WARM_UP_SEQUENCES = (1, 2, 16)  # OpenVINO lays out the weights at a first pass, once for few rows and once for many


class _Block:
    """A place in the pool. A sequence's cache is a list of these, and each is free again when no list has it."""

    def __init__(self, free: list[int]) -> None:
        self._free = free
        self.index = heapq.heappop(free)  # the lowest, so that only as many pages are touched as are ever needed

    def __del__(self) -> None:
        heapq.heappush(self._free, self.index)


def _give_up_pytorch_threads() -> None:
    """Leaves the calling thread without PyTorch's pool. Other models in this process keep theirs."""
    # Setting the number also sets it for every later thread, so another thread sets it back.
    restorer = threading.Thread(target=torch.set_num_threads, args=[torch.get_num_threads()])
    torch.set_num_threads(1)
    restorer.start()
    restorer.join()


class OpenVinoRunner:
    """The runner of quantized models. Sequences with a common prefix share its whole blocks, without a copy."""

    longest_chunk = sys.maxsize
    shares_prefixes = True

    def __init__(self, decoder: Decoder, threads: int) -> None:
        self._graph = CompiledGraph(build_graph(decoder), threads)
        self._stores = [each.any_name for each in self._graph.model.inputs if "_cache." in each.any_name]
        self._block_shape = [decoder.key_heads, CACHE_BLOCK_TOKENS, decoder.head_size]
        self.token_bytes = len(self._stores) * decoder.key_heads * decoder.head_size * 2
        self.vocabulary: int = self._graph.model.output().partial_shape[-1].get_length()

    def start(self, limits: StepLimits) -> None:
        """Sets aside the address space of the pool, and warms up."""
        # The scheduler counts shared blocks for each user. A new sequence copies one before its source may be gone.
        blocks = limits.cached_tokens // CACHE_BLOCK_TOKENS
        blocks += max(min(limits.sequences, blocks) + 2, *_WARM_UP_SEQUENCES)
        size = blocks * CACHE_BLOCK_TOKENS * self.token_bytes
        try:  # NumPy would ask for huge pages, of which each layer takes two
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            problem = f"this machine has no room for a key/value cache of {size // MIB} MiB"
            raise BackendError(f"{problem}; lower kv_cache_memory_bytes") from None
        self._pool = np.frombuffer(memory, np.float16).reshape(len(self._stores), blocks, *self._block_shape)
        self._free = list(range(blocks))
        for request in (self._graph.general, self._graph.single):
            for name, store in zip(self._stores, self._pool, strict=True):
                request.share(name, store)
        for count in _WARM_UP_SEQUENCES:
            self.run([(TokenSequence([0], []), 1) for _ in range(count)])
        self._graph.release_originals()

    def groups(self, step: Step) -> list[Step]:
        return [step]

    def run(self, group: Step) -> torch.Tensor:
        if torch.get_num_threads() > 1:  # while PyTorch's threads waited for more to sample, ours would lack the cores
            _give_up_pytorch_threads()
        for sequence, _ in group:
            if sequence.cache is None:
                sequence.cache, sequence.prefix = self._share(sequence.prefix or [], sequence.done), None
        for sequence, count in group:
            while len(sequence.cache) * CACHE_BLOCK_TOKENS < sequence.done + count:
                sequence.cache.append(self._new_block())
        ids, positions, lasts = flatten_step(group)
        inputs: dict[str, Any] = {
            "input_ids": ids,
            "position_ids": positions,
            "lasts": lasts,
            "max_context_len": max(each.done + count for each, count in group),
            "past_lens": [each.done for each, _ in group],
            "subsequence_begins": [0, *(last + 1 for last in lasts)],
            "block_indices": [block.index for each, _ in group for block in each.cache],
            "block_indices_begins": [0, *itertools.accumulate(len(each.cache) for each, _ in group)],
        }
        request = self._graph.single if len(ids) == 1 else self._graph.general
        return torch.from_numpy(request.run(inputs)[:, 0])

    def _share(self, blocks: list[_Block], tokens: int) -> list[_Block]:
        """Returns a cache with the first `tokens` of another. A last block that is not full is copied."""
        whole, rest = divmod(tokens, CACHE_BLOCK_TOKENS)
        if not rest:
            return blocks[:whole]
        last = self._new_block()
        self._pool[:, last.index, :, :rest] = self._pool[:, blocks[whole].index, :, :rest]
        return [*blocks[:whole], last]

    def _new_block(self) -> _Block:
        if not self._free:
            raise MemoryError("the key/value cache has no free block")
        block = _Block(self._free)
        # Kernels read whole blocks, and another request's NaN would survive a weight of 0.
        self._pool[:, block.index] = 0
        return block
