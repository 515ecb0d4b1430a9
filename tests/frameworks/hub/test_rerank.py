"""Cross-encoders, against `CrossEncoder.predict`, through Cohere's clients, vLLM's form, KServe and BLS."""

import cohere
import httpx
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.frameworks.hub import tiny_encoders as tiny
from tests.frameworks.hub.tiny_encoders import MARCO, TEXTS
from tests.frameworks.llm.tiny_models import llm_model, require_download
from tests.support.repositories import write_model

QUERY = "where is a cat"
CALLER = """
import numpy as np
import triton_python_backend_utils as pb_utils

def call(model, output, **texts):
    inputs = [pb_utils.Tensor(name, np.array([[each] for each in rows], object)) for name, rows in texts.items()]
    response = pb_utils.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=[output]).exec()
    return pb_utils.get_output_tensor_by_name(response, output)

class TritonPythonModel:
    def execute(self, requests):
        score = call("scorer", "score", query=["a cat"] * 70, document=["a dog"] * 70)
        return [pb_utils.InferenceResponse([call("classic", "embedding", text=["a cat"]), score])]
"""
CALLER_CONFIG = """
backend: "python"
input { name: "go" data_type: TYPE_BOOL dims: 1 }
output [{ name: "embedding" data_type: TYPE_FP32 dims: [-1, -1] }, { name: "score" data_type: TYPE_FP32 dims: [-1, 1] }]
"""
CHAT = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}answer"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    tiny.save_cross_encoder(root / "scorer")
    tanh = CrossEncoder(str(tiny.save_cross_encoder(root / "tanh", "xlm-roberta")), activation_fn=torch.nn.Tanh())
    tanh.save(str(root / "tanh"), create_model_card=False)
    chatting = tiny.letter_tokenizer(chat_template=CHAT)
    tiny.save_backbone(root / "judge", "qwen3", transformers.AutoModelForCausalLM, chatting)
    tiny.save_cross_encoder(root / "labels", labels=3)
    tiny.save_classic(root / "classic")
    return root


@pytest.fixture(scope="module")
def server(serve_for_module, folders, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    llm_model(repository, "judge", f"model: {folders}/judge\ntask: score", config='backend: "llm"')
    llm_model(repository, "headless", f"model: {folders}/classic\ntask: score", config='backend: "llm"')
    llm_model(repository, "labels", f"model: {folders}/labels\nconvert: classify", config='backend: "llm"')
    write_model(repository, "caller", CALLER_CONFIG, {"model.py": CALLER})
    require_download(MARCO)
    named = [f"marco={MARCO}", *(folders / name for name in ("scorer", "tanh", "classic"))]
    flags = ["--isolation=thread", "--exit-on-error=false", "--cpus=1", "--disable-auto-complete-config"]
    return serve_for_module(repository, *flags, *(f"--hub={each}" for each in named))


@pytest.fixture(scope="module")
def settings(server):
    with httpx.Client(timeout=60, trust_env=False) as connections:
        yield {"api_key": "none", "base_url": f"http://{server.http_address}", "httpx_client": connections}


def predict(source, documents, query=QUERY):
    scores = CrossEncoder(str(source)).predict([(query, each) for each in documents], batch_size=1)
    return pytest.approx(scores.tolist(), abs=1e-4)


def scores_of(results):
    scores = [each.relevance_score for each in results]
    assert scores == sorted(scores, reverse=True)
    return [each.relevance_score for each in sorted(results, key=lambda each: each.index)]


def rerank(server, **body):
    return server.post("/rerank", {"model": "scorer", "query": QUERY, "documents": TEXTS} | body)


@pytest.mark.parametrize("name", ["scorer", "tanh", "judge", "marco"])
def test_the_scores_are_the_librarys(settings, folders, name):
    documents = [*TEXTS, "word " * 2000]
    answer = cohere.ClientV2(**settings).rerank(model=name, query=QUERY, documents=documents)
    assert scores_of(answer.results) == predict(MARCO if name == "marco" else folders / name, documents)


def test_a_long_query_is_truncated_as_the_library_does(settings, folders):
    answer = cohere.ClientV2(**settings).rerank(model="scorer", query="why so " * 99, documents=TEXTS[:5])
    assert scores_of(answer.results) == predict(folders / "scorer", TEXTS[:5], "why so " * 99)


def test_max_tokens_per_doc(settings, folders):
    answer = cohere.ClientV2(**settings).rerank(
        model="scorer", query=QUERY, documents=["ab cd ef", "a"], max_tokens_per_doc=3
    )
    assert scores_of(answer.results) == predict(folders / "scorer", ["ab c", "a"])
    assert answer.meta.tokens.input_tokens == 2 * (3 + 11) + 3 + 1


def test_documents_as_objects(settings, folders):
    documents = [{"text": "a cat", "title": "pets"}, {"text": "a car", "title": "roads"}]
    call = {"model": "scorer", "query": QUERY, "documents": documents}
    results = cohere.Client(**settings).rerank(**call, return_documents=True).results
    assert scores_of(results) == predict(folders / "scorer", ["a cat", "a car"])
    assert [each.document.title for each in results] == [documents[each.index]["title"] for each in results]
    results = cohere.Client(**settings).rerank(**call, rank_fields=["title", "text"], return_documents=False).results
    assert scores_of(results) == predict(folders / "scorer", ["title: pets\ntext: a cat", "title: roads\ntext: a car"])
    assert results[0].document is None


def test_vllms_form(server):
    whole = rerank(server, top_n=0, truncate_prompt_tokens=-1).json()
    assert [each["document"] for each in whole["results"]] == [
        {"text": TEXTS[each["index"]]} for each in whole["results"]
    ]
    assert len(whole["results"]) == len(TEXTS) and whole["usage"]["total_tokens"] > 100
    best = rerank(server, top_n=2).json()["results"]
    assert [each["index"] for each in best] == [each["index"] for each in whole["results"][:2]]
    assert rerank(server, documents=[]).json()["results"] == []


def test_thousands_of_documents_run_in_batches(server, settings, folders):
    documents = [f"document {'x' * (number % 7)}{' ' * 30}" for number in range(2100)]
    before = server.statistics("scorer")["execution_count"]
    scores = scores_of(cohere.Client(**settings).rerank(model="scorer", query=QUERY, documents=documents).results)
    assert len(scores) == 2100 and scores[-7:] == predict(folders / "scorer", documents[-7:])
    assert server.statistics("scorer")["execution_count"] - before < 500


def test_long_documents_make_small_batches_so_that_other_calls_wait_little(server):
    before = server.statistics("tanh")["execution_count"]
    assert len(rerank(server, model="tanh", documents=["word " * 400] * 128).json()["results"]) == 128
    assert server.statistics("tanh")["execution_count"] - before >= 128 / 9


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"documents": ["a", 5]}, "document 1 must be a string, or an object with a string in 'text'"),
        ({"rank_fields": [{}]}, "'rank_fields' must be distinct strings"),
        ({"query": None}, "'query' is required"),
        ({"query": "x" * (2**20 + 1)}, "the limit is 1048576"),
        ({"top_n": -1}, "'top_n' must be from 0"),
        ({"max_chunks_per_doc": 4}, "'max_chunks_per_doc' is not supported"),
        ({"model": "classic"}, "does not rerank"),
    ],
)
def test_bad_calls(server, body, message):
    reply = rerank(server, **body)
    assert reply.status == 400 and message in reply.json()["error"]["message"]


@pytest.mark.parametrize("message", ["is no cross-encoder: it has no head", "for classification into 3 labels"])
def test_no_task_makes_a_reranker_of_another_model(server, message):
    assert message in server.log


def test_kserve_and_bls(server, folders):
    count = len(TEXTS)
    reply = server.infer(
        "scorer", ("query", "BYTES", [count, 1], [QUERY] * count), ("document", "BYTES", [count, 1], TEXTS)
    )
    assert reply.data("score") == predict(folders / "scorer", TEXTS)
    reply = server.infer("caller", ("go", "BOOL", [1], [True]))
    assert reply.data("score") == predict(folders / "scorer", ["a dog"] * 70, "a cat")
    assert np.allclose(
        reply.data("embedding"), SentenceTransformer(str(folders / "classic")).encode("a cat"), atol=1e-5
    )
