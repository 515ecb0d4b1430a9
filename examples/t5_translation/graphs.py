"""T5 as three ONNX graphs, with the tensor names that Hugging Face's Optimum gives them.

The layers and weights are transformers'. Attention is spelled out here, so that the key/value cache is plain tensors.
"""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import T5ForConditionalGeneration

KeyValue = tuple[Tensor, Tensor]


def split_heads(attention: nn.Module, states: Tensor) -> Tensor:
    return states.reshape(states.shape[0], -1, attention.n_heads, attention.key_value_proj_dim).transpose(1, 2)


def project(attention: nn.Module, states: Tensor) -> KeyValue:
    return split_heads(attention, attention.k(states)), split_heads(attention, attention.v(states))


def attend(attention: nn.Module, states: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    weights = (split_heads(attention, attention.q(states)) @ key.transpose(2, 3) + bias).softmax(dim=-1)
    return attention.o((weights @ value).transpose(1, 2).flatten(2))


def padding_bias(mask: Tensor) -> Tensor:
    return (1 - mask[:, None, None, :].float()) * -1e9


class PositionBias(nn.Module):
    """By a table: the logarithm in T5's formula might round the other way in ONNX Runtime, into another bucket."""

    def __init__(self, stack: nn.Module) -> None:
        super().__init__()
        attention = stack.block[0].layer[0].SelfAttention
        self.reach = attention.relative_attention_max_distance
        table = attention.compute_bias(1, 2 * self.reach + 1, past_seen_tokens=self.reach)
        self.register_buffer("table", table[0, :, 0].detach().contiguous())

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.table[:, (keys[None, :] - queries[:, None]).clamp(-self.reach, self.reach) + self.reach]


class Encoder(nn.Module):
    def __init__(self, t5: T5ForConditionalGeneration) -> None:
        super().__init__()
        self.stack = t5.encoder
        self.position_bias = PositionBias(t5.encoder)

    def forward(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        positions = torch.arange(input_ids.shape[1])
        bias = self.position_bias(positions, positions) + padding_bias(mask)
        states = self.stack.embed_tokens(input_ids)
        for block in self.stack.block:
            own, feed_forward = block.layer
            normed = own.layer_norm(states)
            states = feed_forward(states + attend(own.SelfAttention, normed, *project(own.SelfAttention, normed), bias))
        return self.stack.final_layer_norm(states)


class DecoderStep(nn.Module):
    """Takes one token, so nothing lies ahead of it to be masked."""

    def __init__(self, t5: T5ForConditionalGeneration) -> None:
        super().__init__()
        self.stack = t5.decoder
        self.position_bias = PositionBias(t5.decoder)
        self.lm_head = t5.lm_head
        self.scale = t5.model_dim**-0.5

    def step(self, token: Tensor, mask: Tensor, source: list[KeyValue], past: list[KeyValue]) -> tuple[Tensor, ...]:
        """The logits, then each layer's keys and values with this token's added."""
        positions = torch.arange(past[0][0].shape[2] + 1 if past else 1)
        own_bias, source_bias = self.position_bias(positions[-1:], positions), padding_bias(mask)
        states = self.stack.embed_tokens(token)
        present: list[Tensor] = []
        for layer, block in enumerate(self.stack.block):
            own, cross, feed_forward = block.layer
            normed = own.layer_norm(states)
            key, value = project(own.SelfAttention, normed)
            if past:
                key, value = torch.cat([past[layer][0], key], dim=2), torch.cat([past[layer][1], value], dim=2)
            present += [key, value]
            states = states + attend(own.SelfAttention, normed, key, value, own_bias)
            states = states + attend(cross.EncDecAttention, cross.layer_norm(states), *source[layer], source_bias)
            states = feed_forward(states)
        return self.lm_head(self.stack.final_layer_norm(states) * self.scale), *present


class Decoder(DecoderStep):
    def forward(self, token: Tensor, mask: Tensor, encoded: Tensor) -> tuple[Tensor, ...]:
        source = [project(block.layer[1].EncDecAttention, encoded) for block in self.stack.block]
        return *self.step(token, mask, source, past=[]), *(tensor for pair in source for tensor in pair)


class DecoderWithPast(DecoderStep):
    def forward(self, token: Tensor, mask: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        pairs = list(zip(cache[::2], cache[1::2], strict=True))
        layers = len(self.stack.block)
        return self.step(token, mask, source=pairs[layers:], past=pairs[:layers])


@torch.no_grad()
def write_graphs(t5: T5ForConditionalGeneration, folder: Path) -> None:
    """Writes encoder.onnx, decoder.onnx and decoder_with_past.onnx."""

    def cache_names(prefix: str, *sides: str) -> list[str]:
        layers = range(t5.config.num_decoder_layers)
        return [f"{prefix}.{layer}.{side}.{kind}" for side in sides for layer in layers for kind in ("key", "value")]

    ids, mask, token = (torch.ones(shape, dtype=torch.int64) for shape in ((2, 5), (2, 5), (2, 1)))
    step = {"input_ids": token, "encoder_attention_mask": mask}
    encoded = _export(Encoder(t5), {"input_ids": ids, "attention_mask": mask}, ["last_hidden_state"], folder, "encoder")
    _, *cache = _export(
        Decoder(t5),
        step | {"encoder_hidden_states": encoded},
        ["logits", *cache_names("present", "decoder", "encoder")],
        folder,
        "decoder",
    )
    _export(
        DecoderWithPast(t5),
        step | dict(zip(cache_names("past_key_values", "decoder", "encoder"), cache, strict=True)),
        ["logits", *cache_names("present", "decoder")],
        folder,
        "decoder_with_past",
    )


def _export(
    module: nn.Module, inputs: dict[str, Tensor], output_names: list[str], folder: Path, part: str
) -> Tensor | tuple[Tensor, ...]:
    """Returns the module's outputs, which are the next part's example inputs."""

    def dynamic_axes(name: str) -> dict[int, str]:
        if ".decoder." in name:
            return {0: "batch", 2: "present_length" if name.startswith("present") else "past_length"}
        if ".encoder." in name:
            return {0: "batch", 2: "source_length"}
        one_token = name == "logits" or (name == "input_ids" and part != "encoder")
        return {0: "batch"} if one_token else {0: "batch", 1: "source_length"}

    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but it takes seconds.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            str(folder / f"{part}.onnx"),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_axes={name: dynamic_axes(name) for name in (*inputs, *output_names)},
            dynamo=False,
        )
    return module(*inputs.values())
