"""examples/sentence_embeddings from end to end, as its README runs it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer

from tests.support.examples import build_repository, run_script
from tests.support.installing import CHECKOUT

EXAMPLE = CHECKOUT / "examples" / "sentence_embeddings"
SENTENCES = ["A cat sleeps on the sofa.", "The kitten is napping on the couch.", "Interest rates rose again."]

# The first run downloads 90 MB of weights.
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return build_repository(EXAMPLE / "build.py", tmp_path_factory.mktemp("sentence_embeddings"))


@pytest.fixture(scope="module")
def server(repository, serve_for_module):
    return serve_for_module(repository)


def test_client_prints_what_the_readme_shows(server):
    client = run_script(EXAMPLE / "client.py", "--url", server.http_address, *SENTENCES)

    assert client.returncode == 0, client.stderr
    assert client.stdout in (EXAMPLE / "README.md").read_text(), client.stdout


@pytest.fixture(scope="module")
def unpadded(repository):
    """The vectors that bare ONNX Runtime gives for each sentence by itself, one after another."""
    tokenizer = Tokenizer.from_file(str(repository / "tokenizer/1/tokenizer.json"))
    tokenizer.no_padding()
    assert len({len(tokenizer.encode(sentence)) for sentence in SENTENCES}) == 3
    session = onnxruntime.InferenceSession(repository / "minilm/1/model.onnx", providers=["CPUExecutionProvider"])
    vectors = []
    for sentence in SENTENCES:
        ids = np.array([tokenizer.encode(sentence).ids])
        (states,) = session.run(None, {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids})
        mean = states[0].mean(axis=0)
        vectors += list(mean / np.linalg.norm(mean))
    return vectors


def test_the_sentences_of_one_request_get_the_vectors_that_they_get_alone(server, unpadded):
    served = server.infer("embed", ("TEXT", "BYTES", [3, 1], SENTENCES)).data("EMBEDDING")

    assert served == pytest.approx(unpadded, abs=1e-4)


def test_requests_of_different_lengths_share_a_batch_and_keep_their_vectors(serve, repository, tmp_path, unpadded):
    config = shutil.copytree(repository, tmp_path / "models") / "minilm/config.pbtxt"
    waits_for_three = "dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 60000000 }"
    config.write_text(config.read_text().replace("dynamic_batching {}", waits_for_three))
    server = serve(tmp_path / "models")

    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda text: server.infer("embed", ("TEXT", "BYTES", [1, 1], [text])), SENTENCES))

    assert [value for reply in replies for value in reply.data("EMBEDDING")] == pytest.approx(unpadded, abs=1e-4)
    assert server.statistics("minilm")["execution_count"] == 1
    assert "trim_outputs" not in server.log
