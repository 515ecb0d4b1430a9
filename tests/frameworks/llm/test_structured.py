"""Structured outputs, tools, token counts and /tokenize, through the clients that applications use."""

import asyncio
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import agents
import langchain_core.exceptions
import langchain_openai
import openai
import psutil
import pydantic
import pytest

from tests.frameworks.llm.tiny_models import EOS, TEMPLATE, byte_tokenizer, llm_model, save_tiny
from tests.support.server import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client says so of completions

MESSAGES = [{"role": "user", "content": "Hi"}]
ASKED = {"model": "tiny", "messages": MESSAGES, "seed": 1}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]
    is_far: bool


class Trip(pydantic.BaseModel):
    places: list[Place] = pydantic.Field(min_length=1, max_length=2)
    days: int | None = pydantic.Field(ge=1, le=9)


TOOLS = [openai.pydantic_function_tool(Place), openai.pydantic_function_tool(Trip)]
NAMED = {"type": "function", "function": {"name": "Trip"}}


def function(parameters, **more):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": value}}}


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    weights = save_tiny(tmp_path_factory.mktemp("weights"), "llama", max_position_embeddings=4000)
    repository = tmp_path_factory.mktemp("models")
    template = "{{ greeting }}{{ reasoning_effort }}" + TEMPLATE + "<think>{% if not thinks %}</think>{% endif %}"
    llm_model(repository, "tiny", json.dumps({"model": str(weights), "chat_template": template}))
    return serve_for_module(repository, "--cpus=1")


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_the_client_parses_every_choice_of_a_random_model(client):
    reply = client.chat.completions.parse(response_format=Trip, n=4, **ASKED)
    assert [(type(each.message.parsed), each.finish_reason) for each in reply.choices] == [(Trip, "stop")] * 4
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(response_format=Trip, max_tokens=5, **ASKED)
    closing = {str(byte_tokenizer()("}")["input_ids"][0]): 100}
    reply = client.chat.completions.create(response_format={"type": "json_object"}, logit_bias=closing, **ASKED)
    assert reply.choices[0].message.content == "{}"


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # LangChain's, about the client's own types
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(client, method, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    model = langchain_openai.ChatOpenAI(model="tiny", base_url=str(client.base_url), api_key="none", seed=1)
    structured = model.with_structured_output(Trip, method=method)
    assert isinstance(trip := structured.invoke("Hi"), Trip)
    assert list(structured.stream("Hi"))[-1] == trip


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"guided_choice": ["oui 😀", 'n"on\n']}, 'oui 😀|n"on\n'),
        ({"guided_regex": r"\d{3}/[a-c]"}, "[0-9]{3}/[a-c]"),
        ({"guided_json": {"type": "boolean"}}, "true|false"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"guided_grammar": 'root ::= "x" ("y" | "z")'}, "x[yz]"),
        ({"structured_outputs": {"grammar": 'start: "x" ("y" | "z")'}}, "x[yz]"),
        ({"structured_outputs": {"choice": ["12", "true"]}}, "12|true"),
    ],
)
def test_vllms_parameters_work_on_every_route(client, server, asked, pattern):
    texts = [
        client.chat.completions.create(extra_body=asked, **ASKED).choices[0].message.content,
        client.completions.create(model="tiny", prompt="a", extra_body=asked).choices[0].text,
        *(
            server.post("/v2/models/tiny/generate", {"text_input": "a", **members}).json()["text_output"]
            for members in (asked, {"sampling_parameters": asked})
        ),
    ]
    assert all(re.fullmatch(pattern, each) for each in texts), texts


def test_calls_stream_as_they_come_whole_and_go_back_into_the_history(client):
    asked = ASKED | {"tools": TOOLS, "tool_choice": "required", "logit_bias": {str(EOS): -100}, "temperature": 0.5}
    (choice,) = client.chat.completions.parse(**asked | {"tools": TOOLS[:1]}).choices
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, len({each.id for each in calls})) == ("tool_calls", None, 16)
    with client.chat.completions.stream(**asked | {"tools": TOOLS[:1]}) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert [each.function.parsed_arguments for each in streamed.message.tool_calls] == [
        each.function.parsed_arguments for each in calls
    ]
    assert (streamed.finish_reason, streamed.message.content or None) == ("tool_calls", None)

    results = [{"role": "tool", "tool_call_id": each.id, "content": "ok"} for each in calls]
    reply = client.chat.completions.create(**ASKED | {"messages": [*MESSAGES, choice.message, *results]}, max_tokens=1)
    assert reply.usage.prompt_tokens > 16 * len("<tool_call></tool_call>ok")


@pytest.mark.parametrize(
    "choice", [NAMED, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}]
)
def test_only_the_chosen_tool_is_called(client, choice):
    reply = client.chat.completions.parse(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, n=3, **ASKED)
    assert [type(call.function.parsed_arguments) for each in reply.choices for call in each.message.tool_calls] == [
        Trip
    ] * 3


def test_an_agent_calls_a_tool_and_gives_a_typed_answer(client):
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def distance(city: Literal["Oslo", "Zürich"]) -> str:
        asked.append(city)
        return "far"

    async def run():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="none") as connection:
            model = agents.OpenAIChatCompletionsModel("tiny", connection)
            shuns_calls = {"logit_bias": {byte_tokenizer()("<")["input_ids"][0]: -100}}
            settings = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False, extra_body=shuns_calls)
            agent = agents.Agent("guide", model=model, model_settings=settings, tools=[distance], output_type=Place)
            return await agents.Runner.run(agent, "Hi")

    assert isinstance(asyncio.run(run()).final_output, Place)
    assert asked in (["Oslo"], ["Zürich"])


def test_a_tool_that_is_not_strict_may_have_keywords_that_cannot_be_enforced(client):
    tools = function({"properties": {"a": {"type": "array", "uniqueItems": True, "maxItems": 0}}, "required": ["a"]})
    reply = client.chat.completions.create(tools=tools, tool_choice="required", parallel_tool_calls=False, **ASKED)
    assert reply.choices[0].message.tool_calls[0].function.arguments == '{"a": []}'


@pytest.mark.parametrize(
    "bounds",
    [
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},  # what OpenAPI's int64 becomes
        {"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308},
        {"type": "number", "multipleOf": 1e-30},
    ],
)
def test_a_bound_that_cannot_be_enforced_leaves_a_tools_others_in_force(client, bounds):
    seven = {"type": "integer", "minimum": 7, "maximum": 7}
    tools = function({"properties": {"a": seven, "b": bounds}, "required": ["a"]})
    closes = {str(byte_tokenizer().convert_tokens_to_ids("}")): 100}
    reply = client.chat.completions.create(
        tools=tools, tool_choice="required", parallel_tool_calls=False, logit_bias=closes, **ASKED
    )
    assert reply.choices[0].message.tool_calls[0].function.arguments == '{"a": 7}'


def test_reasoning_has_vllms_fields(client):
    asked = ASKED | {
        "max_tokens": 3,
        "logit_bias": {"64": 100},
        "extra_body": {"chat_template_kwargs": {"thinks": True}},
    }
    message = client.chat.completions.create(**asked).choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("aaa", "aaa", "")
    chunks = client.chat.completions.create(stream=True, **asked)
    assert "".join(each.choices[0].delta.reasoning for each in chunks) == "aaa"


CHAIN = "start: r0\n" + "".join(f'r{n}: r{n + 1} "a"\n' for n in range(12_000)) + 'r12000: "b"'


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf .* Use anyOf"),
        (schema({"type": "text"}), "Invalid type: text"),
        (schema({"$ref": "#/$defs/absent"}), "absent"),
        (schema({"enum": ["a" * 600_000]}), "the limit is 524288"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"guided_regex": "(?=a)b"}, "look-around"),
        ({"guided_choice": []}, "one or more strings"),
        ({"guided_grammar": "start: absent"}, "absent"),
        ({"guided_grammar": CHAIN}, "too deeply nested"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one format"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag.* is not supported"),
        ({"tools": function({"properties": {"a": {"not": {}}}}, strict=True)}, "the parameters of .*f.*not"),
        ({"tools": function({"type": "string"})}, "schema of an object"),
        ({"tools": [{"type": "custom"}]}, "only functions"),
        ({"tools": TOOLS * 2}, "two functions named"),
        ({"tools": TOOLS[:1], "tool_choice": NAMED}, "names .*Trip.*, but tools has .*Place"),
        ({"tool_choice": "required"}, "no tools to call"),
        ({"tools": TOOLS, "tool_choice": "any"}, "must be none, auto"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "needs the tool_call_id"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]}, "JSON"),
        *(({"chat_template_kwargs": {name: "x"}}, "cannot set") for name in ("chat_template", "tokenize", "messages")),
        ({"cache_salt": ""}, "cache_salt.* must be a string of 1 to 1024 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_refused_with_its_cause(client, asked, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.chat.completions.create(extra_body=asked, stream=True, **ASKED)


def test_a_grammar_that_fixes_a_gigabyte_of_text_is_followed_token_by_token(client):
    reply = client.completions.create(model="tiny", prompt="a", extra_body={"guided_regex": "a{1000}{1000}{1000}"})
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("a" * 16, "length")


@pytest.mark.parametrize("length", [4000, 1_000_000])
def test_an_overlong_prompt_has_openais_code(client, length):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="tiny", prompt="a" * length)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_recognises_an_overlong_prompt(client, use_responses_api, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    model = langchain_openai.ChatOpenAI(
        model="tiny", base_url=str(client.base_url), api_key="none", use_responses_api=use_responses_api
    )
    with pytest.raises(langchain_core.exceptions.ContextOverflowError):
        model.invoke("a" * 4000)


@pytest.mark.parametrize(("stop", "content"), [(None, "é😀 a€"), (" a", "é😀")])
def test_log_probabilities_spell_the_text_in_bytes(client, stop, content):
    asked = {"extra_body": {"guided_regex": "é😀 a€b?"}, "logit_bias": {str(EOS): 100}, "stop": stop}
    whole = client.chat.completions.create(logprobs=True, top_logprobs=3, **ASKED, **asked).choices
    pieces = [each.choices[0] for each in client.chat.completions.create(logprobs=True, stream=True, **ASKED, **asked)]
    for choices in (whole, pieces):
        assert b"".join(bytes(one.bytes) for each in choices for one in each.logprobs.content) == content.encode()
    assert whole[0].message.content == content
    old = client.completions.create(model="tiny", prompt="a", logprobs=20, **asked).choices[0].logprobs
    assert (old.text_offset[:8], old.tokens[0]) == ([0, 0, 1, 1, 1, 1, 2, 3], r"bytes:\xc3")
    assert min(map(len, old.top_logprobs)) >= 20


def test_a_chat_and_a_response_take_the_same_settings_without_effect(client):
    same = {"model": "tiny", "prompt_cache_retention": "24h", "extra_body": {"guided_choice": ["a"]}}
    chat = client.chat.completions.create(messages=MESSAGES, verbosity="medium", **same)
    response = client.responses.create(input=MESSAGES, text={"verbosity": "medium"}, **same)
    assert chat.choices[0].message.content == response.output_text == "a"


def test_every_chunk_can_have_the_counts_so_far(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    asked = ASKED | {"max_tokens": 4, "logit_bias": {"64": 100}, "stream_options": options}
    chunks = list(client.chat.completions.create(stream=True, **asked))
    assert [each.usage.completion_tokens for each in chunks] == [1, 2, 3, 4, 4]


def test_cached_tokens_are_counted_within_a_salt(client):
    def cached(salt):
        reply = client.completions.create(model="tiny", prompt="c" * 200, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    first, again, stranger = map(cached, ["one", "one", "two"])
    assert (first, stranger) == (0, 0)
    assert 150 < again < 200


def test_tokenize_gives_what_the_model_would_read(client, server):
    tokens = byte_tokenizer()("é" * 3000)["input_ids"]
    reply = server.post("/tokenize", {"model": "tiny", "prompt": "é" * 3000}).json()
    assert reply == {"count": 6000, "max_model_len": 4000, "tokens": tokens, "token_strs": None}
    assert server.post("/tokenize", {"content": "a", "return_token_strs": True}).json()["token_strs"] == ["a"]
    assert server.post("/tokenize", {"prompt": ""}).json()["tokens"] == []

    chat = {"messages": MESSAGES, "chat_template_kwargs": {"greeting": "Hey"}, "add_generation_prompt": False}
    tokens = server.post("/tokenize", chat).json()["tokens"]
    assert (
        server.post("/detokenize", {"model": "tiny", "tokens": tokens}).json()["prompt"] == "Hey[user]Hi<think></think>"
    )
    count = server.post("/tokenize", {"messages": MESSAGES, "tools": TOOLS}).json()["count"]
    assert count == client.chat.completions.create(tools=TOOLS, max_tokens=1, **ASKED).usage.prompt_tokens
    for tokens in ([257], [-1], ["a"], [2**40]):
        assert server.post("/detokenize", {"tokens": tokens}).status == 400


def test_the_reasoning_effort_reaches_the_chat_template(client):
    plain, low = (
        client.chat.completions.create(max_tokens=1, **more, **ASKED) for more in ({}, {"reasoning_effort": "low"})
    )
    assert low.usage.prompt_tokens == plain.usage.prompt_tokens + len("low")


def test_a_request_without_a_grammar_passes_one_whose_grammar_is_being_compiled(server, client):
    def paused_check():
        for child in psutil.Process(server.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if any(each.endswith("grammar_check.py") for each in child.cmdline()):
                    child.suspend()
                    return child
        return None

    slow = schema({"properties": {f"p{number}": {"pattern": f"^a{{{number}}}.*b"} for number in range(3000)}})
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(client.chat.completions.create, max_tokens=1, **slow, **ASKED)
        check = wait_for(paused_check, "the grammar's check")
        try:
            assert client.chat.completions.create(max_tokens=1, **ASKED).usage.completion_tokens == 1
            assert not held.done()
        finally:
            check.kill()
        with pytest.raises(openai.BadRequestError, match="too large"):
            held.result()
