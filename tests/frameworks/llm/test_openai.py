"""The OpenAI API, through the official client."""

import re
from pathlib import Path

import numpy as np
import openai
import pytest

from tests.frameworks.llm.tiny_models import EOS, byte_tokenizer, generated_text, llm_model, save_tiny
from tests.support.repositories import python_model, write_model
from tests.support.server import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client says so of completions

KEY = "secret"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
CHAT = "[system]Be brief.[user]Hi[assistant]"
TEXTS = """
input [{ name: "text_input" data_type: TYPE_STRING dims: [1] }]
output [{ name: "text_output" data_type: TYPE_STRING dims: [1] }]
"""

# Tells what it was asked.
PLAIN = """
class TritonPythonModel:
    def execute(self, requests):
        def told(request):
            inputs = {each.name(): each.as_numpy().tolist() for each in request.inputs()}
            return np.array([[repr((inputs, json.loads(request.parameters())))]], object)

        return [pb_utils.InferenceResponse([pb_utils.Tensor("text_output", told(each))]) for each in requests]
"""
BYTEWISE = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for byte in requests[0].inputs()[0].as_numpy()[0]:
            output = pb_utils.Tensor("text_output", np.array([bytes([byte])], object))
            error = pb_utils.TritonError("bang") if byte == ord("!") else None
            sender.send(pb_utils.InferenceResponse([output], error=error))
        sender.send(flags=1)
"""
COUNTS = """
class TritonPythonModel:
    def execute(self, requests):
        def vector(request):
            (text,) = request.inputs()[0].as_numpy().ravel()
            return np.float32([[len(text), text.count(b"a"), 0.5]])

        return [pb_utils.InferenceResponse([pb_utils.Tensor("V", vector(each))]) for each in requests]
"""
ENSEMBLE = """
platform: "ensemble" max_batch_size: 8
input { name: "TEXT" data_type: TYPE_STRING dims: [1] }
output { name: "EMBEDDING" data_type: TYPE_FP32 dims: [3] }
ensemble_scheduling { step {
  model_name: "counts" model_version: -1 input_map { key: "T" value: "TEXT" } output_map { key: "V" value: "EMBEDDING" }
} }
"""


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_tiny(
        tmp_path_factory.mktemp("weights"), "llama", {"suppress_tokens": [EOS]}, max_position_embeddings=50_000
    )


@pytest.fixture(scope="module")
def server(serve_for_module, weights, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    llm_model(repository, "tiny", f"model: {weights}")
    limit = 'input { name: "max_tokens" data_type: TYPE_INT32 dims: [1] optional: true }'
    python_model(repository, "plain", f"max_batch_size: 4 {limit} {TEXTS}", PLAIN)
    python_model(repository, "bytewise", TEXTS + "model_transaction_policy { decoupled: true }", BYTEWISE)
    ports = 'input { name: "T" data_type: TYPE_STRING dims: [1] } output { name: "V" data_type: TYPE_FP32 dims: [3] }'
    python_model(repository, "counts", f"max_batch_size: 8 dynamic_batching {{}} {ports}", COUNTS)
    write_model(repository, "embed", ENSEMBLE, {})
    return serve_for_module(repository, f"--api-key={KEY}")


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def test_models_are_listed(client):
    assert [model.id for model in client.models.list()] == ["bytewise", "counts", "embed", "plain", "tiny"]
    assert client.models.retrieve("org/tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="unknown model 'absent'"):
        client.models.retrieve("absent")


def test_every_route_needs_the_key(client):
    stranger = client.with_options(api_key="wrong")
    for call in (
        stranger.models.list,
        lambda: stranger.models.retrieve("tiny"),
        lambda: stranger.completions.create(model="absent", prompt="a"),
        lambda: stranger.chat.completions.create(model="tiny", messages=MESSAGES),
        lambda: stranger.embeddings.create(model="embed", input="a"),
    ):
        with pytest.raises(openai.AuthenticationError, match="needs its API key") as caught:
            call()
        assert caught.value.code == "invalid_api_key"


def test_a_completion_has_a_choice_for_each_prompt_and_copy(client, weights):
    reply = client.completions.create(model="tiny", prompt=["one", "three"], n=2, temperature=0, echo=True, user="u")
    expected = [prompt + generated_text(weights, prompt, 16) for prompt in ("one", "one", "three", "three")]
    assert [(each.index, each.text, each.finish_reason) for each in reply.choices] == [
        (index, text, "length") for index, text in enumerate(expected)
    ]
    assert (reply.object, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("text_completion", 8, 72)
    by_tokens = client.completions.create(model="tiny", prompt=byte_tokenizer()("one")["input_ids"], temperature=0)
    assert "one" + by_tokens.choices[0].text == expected[0]


def test_it_samples_by_default_and_a_seed_repeats(client):
    def texts():
        return [each.text for each in client.completions.create(model="tiny", prompt="a", n=3, seed=5).choices]

    assert texts() == texts()
    assert len(set(texts())) == 3


def test_a_chat_uses_the_models_template_whole_or_streamed(client, weights):
    asked = {"model": "tiny", "temperature": 0, "max_completion_tokens": 40}
    in_parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, MESSAGES[1]]
    reply = client.chat.completions.create(messages=in_parts, **asked)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", generated_text(weights, CHAT, 40))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(CHAT), 40)

    with client.chat.completions.stream(messages=MESSAGES, stream_options={"include_usage": True}, **asked) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        whole = stream.current_completion_snapshot
    assert whole.choices[0].message.content == choice.message.content
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(CHAT), 40)
    assert [each.choices[0].finish_reason for each in chunks[:-1]] == [None] * (len(chunks) - 2) + ["length"]
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices) == ("assistant", [])
    assert len(chunks) > 10


def test_a_stop_string_ends_the_text(client, weights):
    text = generated_text(weights, "a", 60)
    stop = re.findall("[!-~]{2}", text)[1]
    chunks = list(
        client.completions.create(model="tiny", prompt="a", max_tokens=60, temperature=0, stop=stop, stream=True)
    )
    assert "".join(each.choices[0].text for each in chunks) == text.split(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_log_probabilities_come_in_both_forms(client):
    asked = {"model": "tiny", "max_tokens": 3, "temperature": 0, "logit_bias": {"64": 100}}  # the token of "a"
    old = client.completions.create(prompt=CHAT, logprobs=0, **asked).choices[0].logprobs
    new = client.chat.completions.create(messages=MESSAGES, logprobs=True, top_logprobs=2, **asked).choices[0].logprobs
    assert (old.tokens, old.text_offset) == (["a"] * 3, [0, 1, 2])
    assert [(each.token, each.bytes, len(each.top_logprobs)) for each in new.content] == [("a", [97], 2)] * 3
    assert [each.logprob for each in new.content] == pytest.approx(old.token_logprobs)
    assert all(each.top_logprobs[0].logprob >= each.top_logprobs[1].logprob > each.logprob for each in new.content)


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_frees_its_place(client, server, streams):
    def running():
        return int(re.search(r"despina_llm_running_requests\S+ (\d+)", server.metrics())[1])

    asked = {"model": "tiny", "messages": MESSAGES, "n": 2, "extra_body": {"ignore_eos": True}}
    if streams:
        with client.chat.completions.create(stream=True, **asked):
            wait_for(lambda: running() == 2)
    else:
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(timeout=0.5, **asked)
    wait_for(lambda: running() == 0, seconds=10)


@pytest.mark.parametrize(
    ("asked", "name", "words"),
    [
        ({"model": "plain", "tools": [{"type": "function"}]}, "tools", "'tools' is not supported by this model"),
        ({"model": "plain", "response_format": {"type": "json_object"}}, "response_format", "is not supported"),
        ({"extra_body": {"max_token": 3}}, "max_token", "did you mean 'max_tokens'"),
        ({"n": 0}, "n", "from 1 to 128"),
        ({"max_tokens": "many"}, "max_tokens", "must be a whole number"),
        ({"top_logprobs": 2}, "top_logprobs", "needs 'logprobs'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "only text"),
        ({"messages": [{"role": "function", "content": "x"}]}, "messages", "needs a role"),
        ({"messages": []}, None, "messages must be"),
        ({"messages": [{"role": "user", "content": "forbidden"}]}, None, "chat template does not take.*not that"),
        (
            {"messages": [{"role": "user", "content": "x" * 50_000}], "stream": True},
            None,
            "50017 tokens.* 50000 tokens",
        ),
        ({"temperature": -1, "stream": True}, None, "'temperature' must be"),
        ({"model": "plain"}, "model", "use /v1/completions"),
        ({"model": "embed"}, "model", "completes no text"),
    ],
)
def test_what_is_wrong_or_unsupported_is_refused_by_name(client, asked, name, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        client.chat.completions.create(**{"model": "tiny", "messages": MESSAGES, "max_tokens": 1, **asked})
    assert caught.value.param == name


def test_an_unknown_model_route_or_body_is_an_error_in_openais_form(client, server):
    with pytest.raises(openai.NotFoundError, match="did you mean 'tiny'") as caught:
        client.completions.create(model="tinyy", prompt="a")
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.moderations.create(model="tiny", input="a")
    for body in (b"", b"{", b"[]"):
        reply = server.post("/v1/completions", body, {"x-api-key": KEY})
        assert (reply.status, reply.error["type"]) == (400, "invalid_request_error")


def test_any_model_from_text_to_text_completes(client):
    reply = client.completions.create(model="plain", prompt="é", max_tokens=3, temperature=0.5, stop=["a"])
    told = {"max_tokens": [[3]], "text_input": [["é".encode()]]}, {"temperature": 0.5, "stop": '["a"]'}
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage) == (repr(told), "stop", None)
    assert client.completions.create(model="bytewise", prompt="é€").choices[0].text == "é€"
    chunks = client.completions.create(model="bytewise", prompt="é€", stream=True)
    assert [each.choices[0].text for each in chunks] == ["é", "€", ""]


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="it reads the peak of memory from /proc")
def test_a_large_prompt_is_not_copied_for_all_its_choices_at_once(client, server):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) * 1024

    before = peak()
    with pytest.raises(openai.BadRequestError, match="9000000 characters"):
        client.completions.create(model="tiny", prompt="a" * 9_000_000, n=64)
    assert peak() - before < 20 * 9_000_000
    with pytest.raises(openai.BadRequestError, match="up to 128 prompts"):
        client.completions.create(model="tiny", prompt=["a"] * 129)


def test_an_error_in_the_middle_of_a_stream_reaches_the_client(client):
    chunks = client.completions.create(model="bytewise", prompt="a!b", stream=True)
    assert next(chunks).choices[0].text == "a"
    with pytest.raises(openai.APIError, match="bang"):
        next(chunks)


@pytest.mark.parametrize("model", ["counts", "embed"])
@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_any_model_from_text_to_a_vector_embeds(client, model, encoding):
    texts = ["a" * n + "b" for n in range(200)]
    reply = client.embeddings.create(model=model, input=texts, **encoding)
    assert np.array_equal([each.embedding for each in reply.data], [[n + 1, n, 0.5] for n in range(200)])
    assert [each.index for each in reply.data] == list(range(200))
    assert client.embeddings.create(model=model, input="aa", dimensions=3).data[0].embedding == [2, 2, 0.5]


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"dimensions": 2}, "this model gives 3"),
        ({"input": [1, 2]}, "tokens are not"),
        ({"model": "tiny"}, "no embeddings"),
    ],
)
def test_what_embeddings_lack_is_refused(client, asked, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.embeddings.create(**{"model": "embed", "input": "a", **asked})
