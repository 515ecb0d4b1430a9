"""Embedders, against sentence-transformers' own `encode`."""

from concurrent.futures import ThreadPoolExecutor

import langchain_openai
import numpy as np
import openai
import pytest
import transformers
import tritonclient.grpc
import tritonclient.http
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from despina.runtime.backends.hub import packed
from despina.runtime.backends.hub.clipping import clip_unseen
from tests.frameworks.hub import tiny_encoders as tiny
from tests.frameworks.hub.tiny_encoders import MINILM, TEXTS
from tests.frameworks.llm.tiny_models import llm_model, require_download


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    every_mode = modules.Pooling(16, modules.Pooling.POOLING_MODES, include_prompt=False)
    prompts = {"prompts": {"query": "query. ", "document": "text. "}, "default_prompt_name": "document"}
    left = tiny.letter_tokenizer(padding_side="left")
    tiny.save_classic(root / "classic")
    tiny.save_embedder(
        root / "dense", every_mode, modules.Dense(96, 12), modules.Normalize(), kind="roberta", **prompts
    )
    tiny.save_embedder(root / "mpnet", modules.Pooling(16, "max"), kind="mpnet", truncate_dim=8)
    tiny.save_embedder(root / "decoder", modules.Pooling(16, "lasttoken"), kind="qwen3", tokenizer=left)
    tiny.save_embedder(root / "shifting", modules.Pooling(16), kind="distilbert", tokenizer=left)
    static = modules.StaticEmbedding(tiny.letter_tokenizer(), embedding_dim=8)
    SentenceTransformer(modules=[static], device="cpu").save(str(root / "static"), create_model_card=False)
    tiny.save_backbone(root / "masked", auto=transformers.AutoModelForMaskedLM)
    tiny.write_files(tiny.save_backbone(root / "custom"), {"modules.json": [{"path": "", "type": "own.Module"}]})
    return root


@pytest.fixture(scope="module")
def server(serve_for_module, folders, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    llm_model(repository, "masked", f"model: {folders}/masked\ntask: embed")
    llm_model(repository, "short", f"model: {folders}/classic\nmax_model_len: 6\nhf_overrides: {{is_matryoshka: true}}")
    llm_model(repository, "too_long", f"model: {folders}/dense\nmax_model_len: 65")
    llm_model(repository, "quantized", f"model: {folders}/dense\nquantization: int8")
    llm_model(repository, "seeded", f"model: {folders}/static\nseed: 1")
    require_download(MINILM)
    local = ("classic", "dense", "mpnet", "decoder", "shifting", "static", "custom")
    named = [MINILM, *(folders / name for name in local)]
    (template := folders / "chat.jinja").write_text("{{ messages }}")  # for a server's language models alone
    flags = ["--isolation=thread", "--exit-on-error=false", "--cpus=2", f"--chat-template={template}"]
    return serve_for_module(repository, *flags, *(f"--hub={each}" for each in named))


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="none", max_retries=0) as client:
        yield client


def embed(client, model, texts, **options):
    return np.array([each.embedding for each in client.embeddings.create(model=model, input=texts, **options).data])


def encode(source, texts, **options):
    return SentenceTransformer(str(source)).encode(texts, batch_size=1, **options)


def close_to(expected):
    return pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("name", ["classic", "dense", "mpnet", "decoder", "shifting", "static", "masked"])
def test_each_text_gets_the_vector_that_the_library_gives_it_alone(client, folders, name):
    assert embed(client, name, TEXTS) == close_to(encode(folders / name, TEXTS))


@pytest.mark.parametrize(
    "line",
    [
        "classic in float32 on cpu: texts of up to 20 tokens, in batches without padding",
        "dense in float32 on cpu: texts of up to 48 tokens, in batches without padding",
        "decoder in float32 on cpu: texts of up to 48 tokens, in batches by length",
        "shifting in float32 on cpu: texts of up to 48 tokens, one at a time",
        "masked has no modules.json, so it gets mean pooling",
        "has the module 'own.Module', which is not part of sentence-transformers",
        "max_model_len is 65, but the model has 64 positions",
        "the option quantization does not apply to this model's task",
        "the option seed has no effect on the task of",
    ],
)
def test_the_log_says_how_a_model_runs_or_why_it_does_not(server, line):
    assert line in server.log


def test_a_model_from_the_hub_with_true_usage(client):
    texts, library = [*TEXTS, "word " * 3000, " " * 9000 + "late words " * 900], SentenceTransformer(MINILM)
    answer = client.embeddings.create(model=MINILM, input=texts)
    assert np.array([each.embedding for each in answer.data]) == close_to(library.encode(texts))
    assert answer.usage.prompt_tokens == library.preprocess(texts)["attention_mask"].sum()
    assert client.embeddings.create(model="static", input=["abc", "", "de"]).usage.total_tokens == 5


def test_a_named_prompt(client, folders):
    expected = encode(folders / "dense", TEXTS, prompt_name="query")
    assert embed(client, "dense", TEXTS, extra_body={"prompt_name": "query"}) == close_to(expected)
    with pytest.raises(openai.BadRequestError, match=r"no prompt named 'other'; it has .*query"):
        embed(client, "dense", "a", extra_body={"prompt_name": "other"})


def test_a_lower_limit_on_the_tokens(client, folders):
    expected = close_to(encode(folders / "classic", ["abcd"]))
    assert embed(client, "short", "abcdefgh") == expected
    assert embed(client, "classic", "abcdefgh", extra_body={"truncate_prompt_tokens": 6}) == expected
    with pytest.raises(openai.BadRequestError, match="fewer than the model's own tokens"):
        embed(client, "classic", "abcdefgh", extra_body={"truncate_prompt_tokens": 1})


def test_dimensions_only_for_a_model_that_was_trained_for_them(client, folders):
    expected = encode(folders / "classic", ["abc"], truncate_dim=4, normalize_embeddings=True)
    assert embed(client, "short", "abc", dimensions=4) == close_to(expected)
    assert embed(client, "classic", "abc", dimensions=16).shape == (1, 16)
    for model, size, message in (("classic", 4, "is_matryoshka: true"), ("short", 17, "gives 16")):
        with pytest.raises(openai.BadRequestError, match=message):
            embed(client, model, "abc", dimensions=size)


def test_langchain_works_with_the_setting_that_the_refusal_of_tokens_names(server, client, folders):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embed(client, "classic", [[5, 6]])
    embedder = langchain_openai.OpenAIEmbeddings(
        model="classic", base_url=str(client.base_url), api_key="none", check_embedding_ctx_length=False
    )
    assert np.array(embedder.embed_documents(TEXTS)) == close_to(encode(folders / "classic", TEXTS))


def test_kserve_takes_more_rows_than_a_batch(server, folders, protocol):
    texts = getattr(tritonclient, protocol).InferInput("text", [len(TEXTS) * 20, 1], "BYTES")
    texts.set_data_from_numpy(np.array([[text.encode()] for text in TEXTS * 20], object))
    result = server.client(protocol).infer("classic", [texts])
    assert result.as_numpy("embedding") == close_to(np.tile(encode(folders / "classic", TEXTS), (20, 1)))
    assert result.as_numpy("num_input_tokens")[:2].tolist() == [[6], [2]]


def test_bad_and_huge_texts_harm_no_other_request(server, client, folders):
    def send(number):
        if number % 8 == 1:
            text = tritonclient.grpc.InferInput("text", [1, 1], "BYTES")
            text.set_data_from_numpy(np.array([[b"caf\xe9"]], object))
            with pytest.raises(tritonclient.grpc.InferenceServerException, match="must be text in UTF-8"):
                grpc.infer("classic", [text])
        elif number % 8 == 2:
            body = {"model": "classic", "input": "abc", "truncate_prompt_tokens": 1}
            assert server.post("/v1/embeddings", body).status == 400
        else:
            assert embed(client, "classic", "very long " * (1_000_000 if number == 3 else 9)) == expected

    grpc, expected = server.client("grpc"), close_to(encode(folders / "classic", ["very long " * 9]))
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(send, range(48)))


def test_a_model_with_code_of_its_own_keeps_its_forward(folders):
    class OwnBert(transformers.BertModel):
        pass

    assert not packed.pack(OwnBert.from_pretrained(folders / "classic"))


def test_a_text_without_tokens_is_read_only_so_far():
    assert len(clip_unseen(tiny.letter_tokenizer(), " " * 2**20, 512)) == 65_536
