"""Runs a config's `model_warmup` samples on an instance, before it takes requests."""

import asyncio
import math
import os
import struct
from collections.abc import Mapping
from typing import Any

from despina.core import datatypes, wire
from despina.core.buffers import Buffer
from despina.core.errors import ServingError, invalid, quote
from despina.core.frames import BATCH
from despina.core.requests import RequestHeader
from despina.core.tensors import TensorSpec
from despina.engine.outputs import Outputs
from despina.engine.signature import Signature, reshaped
from despina.repository.model import ModelDefinition
from despina.workers.worker import Instance


async def warm_up(definition: ModelDefinition, signature: Signature, outputs: Outputs, instance: Instance) -> None:
    for sample in definition.config["model_warmup"]:
        if not sample["batch_size"]:
            continue
        try:
            # As in Triton, a sample of batch size N is N requests of one row each.
            request = await asyncio.to_thread(_make_request, sample, definition, signature)
            for _ in range(max(sample["count"], 1)):
                parts = await instance.worker.exchange(BATCH, instance.number, request * sample["batch_size"])
                position = 0
                for _ in range(sample["batch_size"]):
                    position += 1 + len(outputs.decode_header(bytes(parts[position])).outputs)
        except ServingError as error:
            raise ServingError(error.code, f"warm-up sample {quote(sample['name'])}: {error.message}") from None


def _make_request(sample: Mapping[str, Any], definition: ModelDefinition, signature: Signature) -> list[Buffer]:
    specs, buffers = [], []
    for name, tensor in sample["inputs"].items():
        shape = (1, *tensor["dims"]) if signature.max_batch_size else tuple(tensor["dims"])
        if port := signature.inputs.get(name):
            shape = result if (result := reshaped(shape, port.client_shape, port.model_shape)) is not None else shape
        specs.append(TensorSpec(name, datatypes.BY_CONFIG_NAME[tensor["data_type"]], shape))
        buffers.append(_make_data(tensor, specs[-1], definition))
    header = RequestHeader(signature.model_name, signature.version, tuple(specs))
    return [wire.encode_work(header, specs, signature.outputs, rows=1), b"", *buffers]


def _make_data(tensor: Mapping[str, Any], spec: TensorSpec, definition: ModelDefinition) -> bytes:
    count = math.prod(spec.shape)
    if "input_data_file" in tensor:
        path = definition.warmup_files[tensor["input_data_file"]]
        try:
            data = path.read_bytes()
        except OSError as error:
            raise invalid(f"cannot read {path}: {error.strerror}") from None
        return data if spec.datatype is datatypes.BYTES else data[: count * spec.datatype.size]
    if spec.datatype is datatypes.BYTES:
        return struct.pack("<I", 0) * count
    if not tensor.get("random_data"):
        return bytes(count * spec.datatype.size)
    if spec.datatype is datatypes.BOOL:
        return os.urandom(count).translate(bytes([0, 1]) * 128)
    return os.urandom(count * spec.datatype.size)
