"""An embedder that `--hub` serves to many clients, against sentence-transformers' `encode` on the whole list."""

import base64
import http.client
import json
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np

from bench.errors import BenchError
from bench.figures import Sample
from bench.frameworks.comparison import TURN_TIMEOUT_S, time_in_turns
from bench.models import Array
from bench.serving.process import serving
from bench.serving.servers import ServerSpec
from despina.core.system.machine import usable_cpus

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS = 32
SENTENCES = 640
WORDS = range(4, 41)  # in a sentence

_VOCABULARY = (
    "the a of to and in on for with from that was is has will not every after before under keeper ship harbour letter "
    "winter morning engine bread garden river market doctor window counted wrote mended opened carried forgot quiet "
    "northern heavy narrow bright thirty lighthouse barometer unanswered photosynthesis"
)


def compare(server: ServerSpec, pairs: int) -> list[tuple[Sample, Sample]]:
    """Returns pairs of served and bare rates, in sentences a second. Fails if any vector differs."""
    import sentence_transformers
    import torch
    import transformers

    torch.set_num_threads(usable_cpus())  # as the server's one instance has
    transformers.logging.disable_progress_bar()
    bare = sentence_transformers.SentenceTransformer(MODEL, device="cpu")
    draw = random.Random(0)
    sentences = [" ".join(draw.choices(_VOCABULARY.split(), k=draw.choice(WORDS))) + "." for _ in range(SENTENCES)]
    with_model = replace(server, command=(*server.command, f"--hub={MODEL}"))
    with serving(with_model, []) as running, ThreadPoolExecutor(CLIENTS) as pool:

        def served() -> Array:
            unsent = iter([*enumerate(sentences)])
            clients = [pool.submit(_embed_one_by_one, running.http_address, unsent) for _ in range(CLIENTS)]
            vectors = {index: vector for client in clients for index, vector in client.result().items()}
            return np.stack([vectors[index] for index in range(SENTENCES)])

        return time_in_turns(served, lambda: bare.encode(sentences), pairs)


def _embed_one_by_one(address: str, unsent: Iterator[tuple[int, str]]) -> dict[int, Array]:
    """Sends one sentence at a time, as OpenAI's client would, until the clients have taken all of them."""
    vectors: dict[int, Array] = {}
    with closing(http.client.HTTPConnection(address, timeout=TURN_TIMEOUT_S)) as connection:
        for index, sentence in unsent:
            body = {"model": MODEL, "input": sentence, "encoding_format": "base64"}
            connection.request("POST", "/v1/embeddings", json.dumps(body).encode())
            answer = json.load(connection.getresponse())
            if "error" in answer:
                raise BenchError(answer["error"]["message"])
            vectors[index] = np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), "<f4")
    return vectors
