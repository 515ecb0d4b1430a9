"""Greedy decoding over T5's three parts. Each step passes the key/value cache back in."""

from collections.abc import Callable

import numpy as np

START_TOKEN, END_TOKEN = 0, 1
MAX_TOKENS = 256
LAYERS = 6

Arrays = dict[str, np.ndarray]
Call = Callable[[str, Arrays, list[str]], Arrays]
"""Takes a model's name, its inputs and the names of the outputs to return."""


def cache_names(*sides: str) -> list[str]:
    return [f"present.{layer}.{side}.{kind}" for layer in range(LAYERS) for side in sides for kind in ("key", "value")]


def generate(call: Call, input_ids: np.ndarray) -> list[int]:
    mask = np.ones_like(input_ids)
    encoded = call("t5_encoder", {"input_ids": input_ids, "attention_mask": mask}, ["last_hidden_state"])
    feed = {"encoder_attention_mask": mask, "input_ids": np.array([[START_TOKEN]], np.int64)}
    first_feed = feed | {"encoder_hidden_states": encoded["last_hidden_state"]}
    outputs = call("t5_decoder", first_feed, ["logits", *cache_names("decoder", "encoder")])
    tokens: list[int] = []
    while True:
        tokens.append(int(outputs.pop("logits")[0, -1].argmax()))
        if tokens[-1] == END_TOKEN or len(tokens) == MAX_TOKENS:
            return tokens
        # The encoder's half of the cache comes once, and stays in the feed.
        feed |= {name.replace("present", "past_key_values"): array for name, array in outputs.items()}
        feed["input_ids"] = np.array([tokens[-1:]], np.int64)
        outputs = call("t5_decoder_with_past", feed, ["logits", *cache_names("decoder")])
