"""Chats on stand-ins for Triton's vLLM and TensorRT-LLM models, through the official client."""

import asyncio
import concurrent.futures
import json

import jsonschema
import openai
import pytest
import transformers
from transformers.models.llama4.processing_llama4 import chat_template as llama4_template
from transformers.models.qwen2_audio.processing_qwen2_audio import Qwen2AudioProcessor

from despina.core.errors import ServingError
from despina.engine.chat import tokenizer as tokenizer_module
from despina.runtime.tokenizer_process import TokenizerSource
from despina.workers.process import WorkerLaunch
from tests.frameworks.llm.tiny_models import SMOLLM, byte_tokenizer, llm_model, require_download, save_tiny
from tests.support.repositories import parameters, python_model, write_model
from tests.support.server import wait_for
from tests.support.triton_llms import DECOUPLED, INFLIGHT_BATCHER, LLM_API, PROMPT_TOKENS, VLLM, StandIns

HI = [{"role": "user", "content": "Hi"}]
TURNS = [{"role": "system", "content": "Be <brief>."}, *HI, {"role": "assistant", "content": " Grüß dich "}, *HI]
QWEN = Qwen2AudioProcessor.default_chat_template.fget(None)
# Writes calls as Mistral's templates do, and misbehaves on request.
OWN = (
    "{% if messages[0].content == 'escape' %}{{ messages.__class__.__mro__ }}{% endif %}"
    "{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
    "{% endfor %}{{ mood }}"
)
CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/name"}}, "$defs": {"name": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
ENSEMBLE = """
platform: "ensemble" max_batch_size: 4
input [{ name: "text_input" data_type: TYPE_STRING dims: [1] }, { name: "max_tokens" data_type: TYPE_INT32 dims: [1] },
  { name: "stop_words" data_type: TYPE_STRING dims: [-1] optional: true },
  { name: "bad_words" data_type: TYPE_STRING dims: [-1] optional: true },
  { name: "exclude_input_in_output" data_type: TYPE_BOOL dims: [1] optional: true }]
output { name: "text_output" data_type: TYPE_STRING dims: [-1] }
ensemble_scheduling { step { model_name: "preprocessing" model_version: -1
  input_map [{ key: "QUERY" value: "text_input" }, { key: "max_tokens" value: "max_tokens" },
    { key: "stop_words" value: "stop_words" }, { key: "bad_words" value: "bad_words" },
    { key: "exclude_input_in_output" value: "exclude_input_in_output" }]
  output_map { key: "text_output" value: "text_output" } } }
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    require_download(SMOLLM)
    models = StandIns(root := tmp_path_factory.mktemp("stand-ins"))
    for name, template in (("llama", llama4_template), ("qwen", QWEN)):
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens({"bos_token": "<begin>", "additional_special_tokens": ["[TOOL_CALLS]"]})
        tokenizer.chat_template = template
        tokenizer.save_pretrained(root / name)
    models.add("vllm", VLLM, {"model.json": json.dumps({"model": SMOLLM})})
    models.add("llmapi", LLM_API, {"model.yaml": f"model: {root / 'llama'}\nbackend: pytorch"})
    models.add("bls", INFLIGHT_BATCHER + DECOUPLED)
    models.add("preprocessing", INFLIGHT_BATCHER.replace("text_input", "QUERY"), tokenizer_dir=root / "qwen")
    write_model(models.repository, "ensemble", ENSEMBLE, {})
    files = {"model.json": '{"model": "/absent"}', "own.jinja": OWN}
    models.add("mistral", VLLM, files, chat_tokenizer=root / "qwen", chat_template_file="own.jinja")
    return models


@pytest.fixture(scope="module")
def server(serve_for_module, models):
    return serve_for_module(models.repository, "--model-control-mode=explicit", "--load-model=*")


def client_of(server):
    return openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="unused", max_retries=0)


@pytest.fixture(params=["whole", "streamed"])
def chat(server, request):
    def chat(model, messages=HI, **members):
        if request.param == "whole":
            return client.chat.completions.create(model=model, messages=messages, **members)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        members |= {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in client.chat.completions.create(model=model, messages=messages, **members):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    with client_of(server) as client:
        yield chat


def prompt_of(models):
    (prompt,) = models.asked.get("text_input") or models.asked["QUERY"]
    return prompt[0] if isinstance(prompt, list) else prompt


def calls_of(reply):
    return [(each.function.name, json.loads(each.function.arguments)) for each in reply.choices[0].message.tool_calls]


def tokenizers_of(server):
    return [each for each in server.workers() if each.cmdline()[2:3] == ["tokenizer"]]


@pytest.mark.parametrize(("model", "source"), [("vllm", ""), ("llmapi", "llama"), ("bls", "qwen")])
def test_the_prompt_is_that_of_transformers_with_the_engines_own_tokenizer(chat, models, model, source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.root / source if source else SMOLLM)
    models.say("Grüß Gott")
    for messages in (HI, TURNS):
        reply = chat(model, messages)
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert prompt_of(models) == prompt
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Grüß Gott", "stop")
        counted = len(tokenizer.encode(prompt)), len("Grüß Gott".encode())
        usage = reply.usage.prompt_tokens, reply.usage.completion_tokens
        assert usage == (counted if model == "llmapi" else (PROMPT_TOKENS, 3))


def test_an_ensemble_has_the_tokenizer_of_its_step(server, models):
    models.say("Hello")
    reply = server.post("/v1/chat/completions", {"model": "ensemble", "messages": HI}).json()
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.root / "qwen")
    prompt = tokenizer.apply_chat_template(HI, tokenize=False, add_generation_prompt=True)
    assert (prompt_of(models), models.asked["max_tokens"]) == (prompt, [[1024]])
    assert reply["usage"]["completion_tokens"] == 5
    tokens = server.post("/tokenize", {"model": "ensemble", "messages": HI}).json()["tokens"]
    assert (tokens, len(tokens)) == (tokenizer.encode(prompt), reply["usage"]["prompt_tokens"])
    assert server.post("/detokenize", {"model": "ensemble", "tokens": tokens}).json()["prompt"] == prompt


def test_calls_are_parsed_in_the_form_that_the_template_shows(chat, models):
    calls = [{"name": "weather", "arguments": {"city": "Köln"}}, {"name": "time", "arguments": {}}]
    models.say(f"[TOOL_CALLS]{json.dumps(calls)}")
    reply = chat("mistral", tools=TOOLS, extra_body={"chat_template_kwargs": {"mood": "calm"}})
    assert prompt_of(models) == f"[TOOLS]{json.dumps(TOOLS)}[user]Hicalm"
    assert json.loads(models.asked["sampling_parameters"][0])["skip_special_tokens"] is False
    assert calls_of(reply) == [("weather", {"city": "Köln"}), ("time", {})]
    assert reply.choices[0].finish_reason == "tool_calls"

    models.say("It rains.")
    message = reply.choices[0].message.model_dump(include={"role", "tool_calls"}, exclude_none=True)
    results = [{"role": "tool", "tool_call_id": each["id"], "content": "wet"} for each in message["tool_calls"]]
    answer = chat("mistral", [*HI, message, *results], tools=TOOLS, n=2)
    assert [each.message.content for each in answer.choices] == ["It rains."] * 2
    assert prompt_of(models).endswith("[tool]wet[tool]wet")


def test_llamas_calls_are_parsed_and_other_json_is_content(chat, models):
    models.say('{"name": "weather", "parameters": {"city": "Bonn"}}')
    assert calls_of(chat("llmapi", tools=TOOLS)) == [("weather", {"city": "Bonn"})]
    models.say('{"name": "Ada"}')
    assert chat("llmapi", tools=TOOLS).choices[0].message.content == '{"name": "Ada"}'


def test_a_template_without_tools_is_told_how_to_call(chat, models):
    models.say('One moment.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Bonn"}}\n</tool_call>')
    reply = chat("bls", tools=TOOLS)
    assert '"name": "weather"' in prompt_of(models)
    assert (reply.choices[0].message.content.strip(), calls_of(reply)) == (
        "One moment.",
        [("weather", {"city": "Bonn"})],
    )


def test_a_named_tool_guides_the_engine_by_its_schema(chat, models):
    models.say('{"city": "Bonn"}')
    named = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    assert calls_of(chat("bls", **named)) == [("weather", {"city": "Bonn"})]
    assert json.loads(models.asked["guided_decoding_guide"][0][0]) == CITY
    cut = chat("vllm", max_tokens=2, **named).choices[0]
    assert (cut.finish_reason, cut.message.tool_calls, cut.message.content) == ("length", None, "")
    with pytest.raises(openai.BadRequestError, match="no input for guided decoding"):
        chat("llmapi", **named)


def test_a_required_call_may_be_of_any_tool_and_a_format_leaves_the_choice(chat, models):
    def allows(value):
        guide = json.loads(json.loads(models.asked["sampling_parameters"][0])["structured_outputs"])
        return jsonschema.Draft202012Validator(guide["json"]).is_valid(value)

    models.say('{"name": "time", "arguments": {}}')
    assert calls_of(chat("vllm", tools=TOOLS, tool_choice="required")) == [("time", {})]
    assert [allows({"name": "weather", "arguments": {"city": city}}) for city in ("Bonn", 1)] == [True, False]
    assert not allows({"sum": 1})

    models.say('{"sum": 1}')
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object", "required": ["sum"]}}}
    assert chat("vllm", tools=TOOLS, response_format=form).choices[0].message.content == '{"sum": 1}'
    assert allows({"sum": 1})
    assert allows({"name": "time", "arguments": {}})


def test_a_template_is_sandboxed_and_a_bad_chat_harms_no_other(server, models):
    def ask(content):
        return server.post("/v1/chat/completions", {"model": "mistral", "messages": [HI[0] | {"content": content}]})

    assert "unsafe" in ask("escape").error["message"]
    assert "the limit is" in ask("a" * 5_000_000).error["message"]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        counts = pool.map(
            lambda size: server.post("/tokenize", {"model": "mistral", "prompt": "a" * size}), range(1, 33)
        )
        assert [each.json()["count"] for each in counts] == [*range(1, 33)]


def test_a_prompt_too_long_to_tokenize_at_once_is_still_counted(server, models):
    body = {"model": "llmapi", "prompt": "a" * 600_000}
    assert "the limit is 524288" in server.post("/tokenize", body).error["message"]
    models.say("Hello there!")
    usage = server.post("/v1/completions", body | {"n": 2, "max_tokens": 3, "stop": " "}).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (600_000, 2 * len("Hello"))


def test_a_tokenizer_is_restarted_under_a_stream_and_ends_with_its_model(server, models):
    before = {*tokenizers_of(server)}
    assert server.post("/v1/models/mistral/unload").status == 200
    wait_for(lambda: len(before) - sum(each.is_running() for each in before) == 1)
    assert server.post("/v1/models/mistral/load").status == 200
    assert server.post("/tokenize", {"model": "mistral", "prompt": "a"}).status == 200
    (process,) = {*tokenizers_of(server)} - before
    assert not any("libtorch" in each.path for each in process.memory_maps())
    models.say('Wait.[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Bonn"}}]')
    (models.root / "pause").touch()
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    with client_of(server) as client:
        for chunk in client.chat.completions.create(model="mistral", messages=HI, tools=TOOLS, stream=True):
            state.handle_chunk(chunk)
            if process.is_running():
                process.kill()
                wait_for(lambda: not process.is_running())
                (models.root / "pause").unlink()
    reply = state.current_completion_snapshot
    assert (reply.choices[0].message.content, calls_of(reply)) == ("Wait.", [("weather", {"city": "Bonn"})])
    assert server.post("/tokenize", {"model": "mistral", "prompt": "a"}).json()["count"] == 1


def test_a_template_that_never_ends_is_stopped_and_a_cancelled_call_leaves_no_reply(models, monkeypatch):
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"

    async def run():
        source = TokenizerSource(str(models.root / "qwen"), "/", "", endless)
        process = tokenizer_module.TokenizerProcess("slow", source, WorkerLaunch(1))
        try:
            assert await process.call("count", text="a") == 1
            abandoned = asyncio.ensure_future(process.call("count", text="ab"))
            await asyncio.sleep(0)
            abandoned.cancel()
            assert await process.call("count", text="abc") == 3
            monkeypatch.setattr(tokenizer_module, "CALL_SECONDS", 0.2)
            with pytest.raises(ServingError, match=r"took more than 0\.2 s"):
                await process.call("describe", asked={"messages": json.dumps(HI)})
        finally:
            process.close()

    asyncio.run(run())


def test_the_flags_give_any_text_model_a_template(serve, models, tmp_path):
    source = """
    class TritonPythonModel:
        def execute(self, requests):
            prompts = [pb_utils.get_input_tensor_by_name(each, "text_input").as_numpy() for each in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("text_output", each)]) for each in prompts]
    """
    config = "".join(
        f'{role} {{ name: "text_{role}" data_type: TYPE_STRING dims: [1] }}' for role in ("input", "output")
    )
    python_model(tmp_path / "models", "echo", config + parameters(tokenizer="its own business"), source)
    llm_model(tmp_path / "models", "tiny", f"model: {save_tiny(tmp_path / 'weights', 'llama')}")
    (tmp_path / "chat.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    flags = ("--tokenizer", models.root / "qwen", "--chat-template", tmp_path / "chat.jinja", "--backend=vllm")
    with client_of(serve(tmp_path / "models", *flags)) as client:
        reply = client.chat.completions.create(model="echo", messages=HI)
        assert client.chat.completions.create(model="tiny", messages=HI, max_tokens=1).usage.prompt_tokens == len("Hi")
    assert (reply.choices[0].message.content, reply.usage.total_tokens) == ("<begin>Hi", 6)
