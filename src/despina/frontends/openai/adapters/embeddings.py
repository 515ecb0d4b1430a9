"""Gets embeddings from Triton's vLLM backend, which takes and gives them as JSON."""

import json
from collections.abc import AsyncIterator, Sequence

import msgspec
import numpy as np

from despina.engine.models.model import LoadedModel
from despina.frontends.openai.exchange import OpenAiRequests, Outputs

REQUEST, VECTOR = "embedding_request", "embedding"


async def embed_with_vllm(
    exchange: OpenAiRequests, model: LoadedModel, texts: Sequence[str], dimensions: int | None
) -> AsyncIterator[tuple[int, Outputs, bool]]:
    """Yields what `OpenAiRequests.run` does, with each text's vector as the output VECTOR."""
    pooling = {"dimensions": [dimensions]} if dimensions else {}
    common = {"text_input": "", "return_num_input_tokens": True}  # the first is required, though it is not read
    bodies = (common | {REQUEST: json.dumps({"input": text, "pooling_params": pooling})} for text in texts)
    async for number, outputs, is_last in exchange.run(model, bodies):
        if "text_output" in outputs:
            outputs[VECTOR] = np.array(msgspec.json.decode(outputs["text_output"].item(), type=list[float]))
        yield number, outputs, is_last
