"""The routes and flags of Triton's OpenAI front end, and completions on its vLLM and TensorRT-LLM models."""

import json
import re

import numpy as np
import pytest
import tritonclient.utils

from tests.support.repositories import python_model
from tests.support.server import request, wait_for
from tests.support.triton_llms import DECOUPLED, INFLIGHT_BATCHER, LLM_API, OLD_VLLM, PROMPT_TOKENS, VLLM, StandIns

ADMIN = {"admin-key": "secret"}
TOO_LONG = "context_length_exceeded"
INPUT_IDS = 'input { name: "input_ids" data_type: TYPE_INT32 dims: [-1] optional: true }'
WEIGHTS, LAYERS = np.float16([[[1, 2], [3, 4]]]), np.int32([[[0, 0, 8], [0, 1, 8]]])


def ports(output, kind, *inputs):
    listed = "".join(f'input {{ name: "{name}" data_type: TYPE_STRING dims: [1] }}' for name in inputs)
    return f'{listed} output {{ name: "{output}" data_type: TYPE_{kind} dims: [1] }}'


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    models = StandIns(root := tmp_path_factory.mktemp("stand-ins"))
    np.save(root / "model.lora_weights.npy", WEIGHTS)
    np.save(root / "model.lora_config.npy", LAYERS)
    adapters = {"multi_lora.json": json.dumps({"doll": str(root), "sheep": str(root)})}
    models.add("vllm", VLLM, adapters | {"model.json": '{"enable_lora": "true"}'})
    models.add("old_vllm", OLD_VLLM)
    models.add("own", OLD_VLLM.replace('"text_input"', '"text_input" optional: true') + INPUT_IDS)
    models.add("bls", INFLIGHT_BATCHER + DECOUPLED, adapters)
    models.add("accumulating", INFLIGHT_BATCHER + DECOUPLED, accumulate_tokens="true")
    models.add("unstreamed", INFLIGHT_BATCHER)
    models.add("llmapi", LLM_API)
    python_model(models.repository, "embedder", ports("vector", "FP32", "text"))
    python_model(models.repository, "reranker", ports("score", "FP32", "query", "document"))
    python_model(models.repository, "transcriber", ports("text_output", "STRING", "audio"))
    python_model(models.repository, "classifier", ports("label", "INT32", "text"))
    return models


@pytest.fixture(scope="module")
def server(serve_for_module, models):
    flags = ["--openai-port=0", "--lora-separator=_lora_", "--model-control-mode=on-demand", "--default-max-tokens=9"]
    flags += ["--openai-restricted-api", "model-repository,metrics", "admin-key", "secret"]
    return serve_for_module(models.repository, *flags)


@pytest.fixture(scope="module")
def call(server):
    address = re.search(r"OpenAI on ([^\s,]+)", server.log)[1]
    return lambda path, body=None, headers=None: request(
        address, "GET" if body is None else "POST", path, body, headers
    )


@pytest.fixture
def complete(call, models):
    def complete(model, **members):
        """Returns the text, the finish reason and the usage, whether the answer is streamed or not."""
        usage = {"stream_options": {"include_usage": True}} if members.get("stream") else {}
        reply = call("/v1/completions", {"model": model, "prompt": "Say", **members, **usage})
        assert reply.status == 200, reply.body
        chunks = [*map(json.loads, re.findall(rb"^(?:data: )?(\{.*)", reply.body, re.MULTILINE))]
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        return "".join(each["text"] for each in choices), choices[-1]["finish_reason"], chunks[-1]["usage"]

    models.say("Hello there!")
    return complete


def listed(call):
    return [each["id"] for each in call("/v1/models", headers=ADMIN).json()["data"]]


def test_a_listing_has_what_the_routes_can_serve_and_loads_nothing(call, server):
    def loaded():
        return server.post("/v2/repository/index", {"ready": True}, ADMIN).json()

    before, names = loaded(), listed(call)
    assert {"vllm", "bls", "llmapi", "embedder", "reranker", "transcriber"} < {*names}
    assert "classifier" not in names
    assert loaded() == before

    assert call("/v1/models/classifier/load", {}, ADMIN).json()["id"] == "classifier"
    assert call("/v1/models/embedder/load", b"", ADMIN).json()["created"] > 0
    assert listed(call) == names
    assert call("/v1/models/classifier", headers=ADMIN).status == 404
    assert call("/v1/models/unload", {}, ADMIN).status == 405
    assert call("/v1/models/org/classifier/unload", {}, ADMIN).json() == {"status": "success", "model": "classifier"}
    assert "classifier" not in str(loaded())


def test_the_port_has_health_and_metrics_but_not_kserve(call, server):
    assert [get(path).status for get in (call, server.get) for path in ("/health", "/health/ready")] == [200] * 4
    assert b"# TYPE " in call("/metrics", headers=ADMIN).body
    assert call("/v2/models/vllm").status == server.get("/metrics").status == 404


def test_a_restriction_holds_on_every_port(call, server):
    refused = call("/v1/models"), call("/metrics"), call("/v1/models/vllm/unload", b"{"), server.get("/v1/models")
    assert all(b"expecting header 'admin-key'" in each.body for each in refused)
    with pytest.raises(tritonclient.utils.InferenceServerException, match="restricted"):
        server.client("grpc").unload_model("vllm")


def test_health_follows_readiness_and_needs_no_key(serve, tmp_path):
    python_model(tmp_path, "broken", ports("a", "FP32", "b"), "raise ValueError")
    server = serve(tmp_path, "--exit-on-error=false", "--api-key=key", "--http-restricted-api=health:probe=yes")
    statuses = [
        request(server.http_address, "GET", path, None, {"probe": "yes"}).status
        for path in ("/health", "/health/ready")
    ]
    assert statuses == [503, 400]
    assert server.get("/health").status == server.get("/v2/health/ready").status == 403


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["vllm", "bls", "accumulating", "unstreamed", "llmapi"])
def test_each_kind_gives_the_same_answer(complete, model, stream):
    def usage(tokens):
        counts = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens, "total_tokens": PROMPT_TOKENS + tokens}
        return None if model == "llmapi" else counts  # which takes a tokenizer

    assert complete(model, stream=stream) == ("Hello there!", "stop", usage(4))
    assert complete(model, stream=stream, max_tokens=2, echo=True) == ("SayHello ", "length", usage(2))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["bls", "llmapi"])
def test_a_stop_string_that_tensorrt_llm_leaves_in_is_cut(complete, model, stream):
    assert complete(model, stream=stream, stop=" ther")[:2] == ("Hello", "stop")
    assert complete(model, stream=stream, stop=["!?"])[:2] == ("Hello there!", "stop")


@pytest.mark.parametrize(("model", "stream"), [("bls", True), ("llmapi", True), ("llmapi", False)])
def test_an_engine_that_runs_past_a_stop_string_is_cancelled(complete, models, model, stream):
    models.say("One.\nTwo. Three...")
    assert complete(model, stream=stream, stop="\n")[:2] == ("One.", "stop")


def test_parameters_reach_the_inputs_that_each_kind_declares(complete, models):
    given = {"temperature": 0.5, "stop": ["a", "b"], "seed": -1, "top_k": -1, "logit_bias": {}}
    complete("vllm", **given)
    assert json.loads(models.asked["sampling_parameters"][0]) == given | {"max_tokens": 9}

    complete("bls", **given)
    switches = ("exclude_input_in_output", "return_num_input_tokens", "return_num_output_tokens")
    expected = {"text_input": "Say", "max_tokens": 9, "temperature": 0.5, "top_p": 1, "top_k": 0, "seed": 2**64 - 1}
    expected |= {"stream": False, **dict.fromkeys(switches, True)}
    assert models.asked == {name: [[value]] for name, value in expected.items()} | {"stop_words": [["a", "b"]]}

    complete("llmapi", stream=True, **given)
    expected = {"max_tokens": [9], "temperature": [0.5], "top_p": [1], "top_k": [0], "seed": [2**64 - 1]}
    expected |= {"exclude_input_from_output": [True]}
    others = {"text_input": ["Say"], "streaming": [True], "return_finish_reason": [True]}
    assert models.asked == {f"sampling_param_{name}": value for name, value in expected.items()} | others


def test_values_that_an_engine_would_fail_on_are_put_in_its_terms(complete, models):
    complete("vllm", top_p=0, seed=2**64)
    assert json.loads(models.asked["sampling_parameters"][0]) == {"top_p": 1, "top_k": 1, "seed": 0, "max_tokens": 9}
    complete("llmapi", top_p=0, repetition_penalty=1)
    assert (models.asked["sampling_param_top_p"], models.asked["sampling_param_top_k"]) == ([1], [1])


def test_a_format_reaches_the_engines_guided_decoding(complete, models):
    schema = {"type": "object", "required": ["a"]}
    as_json = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
    for model, name in (("vllm", "structured_outputs"), ("old_vllm", "guided_decoding")):
        complete(model, **as_json)
        assert json.loads(json.loads(models.asked["sampling_parameters"][0])[name]) == {"json": schema}
    for members, kind, guide in (
        (as_json, "json_schema", json.dumps(schema)),
        ({"guided_choice": ["a b", "c.d"]}, "regex", r"a b|c\.d"),
    ):
        complete("bls", **members)
        assert (models.asked["guided_decoding_guide_type"], models.asked["guided_decoding_guide"]) == (
            [[kind]],
            [[guide]],
        )


@pytest.mark.parametrize(
    ("model", "members", "said"),
    [
        ("bls", {"min_p": 0.1}, "'min_p' is not supported by model 'bls'"),
        ("bls", {"logprobs": 1}, "has no output 'logprobs'"),
        ("llmapi", {"response_format": {"type": "json_object"}}, "'response_format' is not supported"),
        ("vllm", {"cache_salt": "tenant"}, "'cache_salt' is not supported"),
        ("vllm", {"logit_bias": {"5": 1}}, "'logit_bias' is not supported"),
        ("vllm", {"min_tokens": 10}, "at most max_tokens, which is 9"),
        ("vllm", {"temperature": "hot"}, "'temperature' must be a number"),
        ("vllm", {"prompt": [1, 2]}, "send text"),
    ],
)
def test_what_an_engine_cannot_do_is_refused_by_name(call, model, members, said):
    reply = call("/v1/completions", {"model": model, "prompt": "Say", **members})
    assert (reply.status, said in reply.error["message"]) == (400, True), reply.body


@pytest.mark.parametrize(
    ("model", "said", "code"),
    [
        ("vllm", "The decoder prompt (length 50) is longer than the maximum model length of 32.", TOO_LONG),
        ("bls", "Prompt length (50) exceeds maximum input length (32). Set log level to info", TOO_LONG),
        ("llmapi", "The sum of prompt length (50.0), query length (0) should not exceed max_num_tokens (32)", TOO_LONG),
        ("vllm", "EngineCore encountered an issue", None),
    ],
)
def test_an_overlong_prompt_is_the_clients_error(call, models, model, said, code):
    models.say(f"Error generating: {said}")
    reply = call("/v1/completions", {"model": model, "prompt": "Say"})
    assert (reply.status, reply.error["code"]) == (400 if code else 500, code)
    assert not code or re.search("has 50 tokens.*32", reply.error["message"])


def test_a_model_that_looks_like_vllms_but_takes_tokens_gets_them(complete, models):
    assert complete("own", prompt=[1, 2])[0] == "Hello there!"
    assert models.asked["input_ids"] == [1, 2]


def test_a_chat_without_a_tokenizer_is_told_how_to_name_one(call):
    reply = call("/v1/chat/completions", {"model": "bls", "messages": [{"role": "user", "content": "Hi"}]})
    assert reply.status == 400
    assert "--tokenizer" in reply.error["message"]


def test_a_lora_adapter_is_chosen_by_the_models_name(call, complete, models, server):
    complete("vllm_lora_sheep")
    assert json.loads(models.asked["sampling_parameters"][0])["lora_name"] == "sheep"
    complete("bls_lora_sheep")
    asked = models.asked
    assert (asked["lora_weights"], asked["lora_config"]) == (WEIGHTS.tolist(), LAYERS.tolist())
    np.save(models.root / "model.lora_weights.npy", -WEIGHTS)
    assert call("/v1/models/bls/unload", {}, ADMIN).status == 200
    complete("bls_lora_sheep")
    assert models.asked["lora_task_id"] != asked["lora_task_id"]  # or the engine would use the weights in its cache
    assert {"bls_lora_doll", "vllm_lora_doll"} < {*listed(call)}
    reply = call("/v1/completions", {"model": "vllm_lora_goat", "prompt": "Say"})
    assert (reply.status, reply.error["message"]) == (404, "model 'vllm' has no LoRA adapter 'goat'")
    # That model.json names no model, which harms only chats.
    wait_for(lambda: "chats will fail, since the tokenizer of model 'vllm' does not start" in server.log)


def test_vllm_makes_embeddings(call):
    reply = call("/v1/embeddings", {"model": "vllm", "input": ["a", "abc"], "dimensions": 2}).json()
    assert [each["embedding"] for each in reply["data"]] == [[1, 0.5], [3, 0.5]]
    assert reply["usage"]["prompt_tokens"] == 2 * PROMPT_TOKENS
