"""/v1/responses, through the openai package, the Agents SDK and LangChain."""

import asyncio
import json
import os
import re
from typing import Literal

import agents
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from tests.frameworks.llm.responses_checks import checked_response, read_events
from tests.frameworks.llm.tiny_models import EOS, SMOLLM, generated_text, llm_model, require_download, save_tiny
from tests.support.repositories import python_model
from tests.support.server import wait_for

pytestmark = pytest.mark.timeout(600)

KEY = "secret"
CONTEXT = 20_000
QUESTION = "What is the weather in Paris?"
PORTS = """
input [{ name: "messages" data_type: TYPE_STRING dims: [1] }]
input [{ name: "chat_template_kwargs" data_type: TYPE_STRING dims: [1] optional: true }]
output [{ name: "text_output" data_type: TYPE_STRING dims: [1] }]
model_transaction_policy { decoupled: true }
"""
# Answers with its chat_template_kwargs, or else its messages, and then fails if they have a "!".
MIRROR = """
class TritonPythonModel:
    def execute(self, requests):
        sender, given = requests[0].get_response_sender(), min(requests[0].inputs(), key=lambda each: each.name())
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("text_output", given.as_numpy())]))
        if b"!" in given.as_numpy()[0]:
            sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("bang")))
        sender.send(flags=1)
"""
City = Literal["Paris", "Rome"]


class Place(pydantic.BaseModel):
    city: City
    is_sunny: bool


def function(name):
    city = {"city": {"type": "string", "enum": ["Paris", "Rome"]}}
    parameters = {"type": "object", "properties": city, "required": ["city"], "additionalProperties": False}
    return {"type": "function", "name": name, "parameters": parameters, "strict": True}


def user(text):
    return {"role": "user", "content": text}


TOOLS = [function("weather"), function("time")]
CALL = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"city": "Paris"}'}
OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "sunny"}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    return save_tiny(folder, "llama", {"suppress_tokens": [EOS]}, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def server(serve_for_module, weights, tmp_path_factory):
    require_download(SMOLLM)
    repository = tmp_path_factory.mktemp("models")
    llm_model(repository, "tiny", f"model: {weights}")
    llm_model(repository, "smol", f"model: {SMOLLM}")
    python_model(repository, "mirror", PORTS, MIRROR)
    return serve_for_module(repository, f"--api-key={KEY}", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


@pytest.fixture
def connection(server, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    agents.set_tracing_disabled(True)
    return {"base_url": f"http://{server.http_address}/v1", "api_key": KEY, "max_retries": 0}


@pytest.fixture
def client(connection):
    with openai.OpenAI(**connection) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    """Makes a call, checks all that comes back against the client's models, and returns the response."""

    def respond(model="tiny", **asked):
        streams = request.param == "streamed"
        create = client.responses.with_streaming_response.create
        with create(model=model, stream=streams, **{"temperature": 0} | asked) as reply:
            return read_events(reply.text())[-1].response if streams else checked_response(reply.json())

    return respond


def test_a_response_is_the_chats_answer_and_repeats_the_call(respond, weights):
    prompt = "[system]Be brief.[user]Hi[assistant]"
    asked = {"instructions": "Be brief.", "max_output_tokens": 20, "metadata": {"a": "b"}, "top_p": 0.5}
    response = respond(input="Hi", store=True, user="u", extra_body={"cache_salt": "tenant"}, **asked)
    assert response.output_text == generated_text(weights, prompt, 20)
    assert {name: getattr(response, name) for name in asked} == asked
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.store, response.model) == ("incomplete", False, "tiny")
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (len(prompt), 20, len(prompt) + 20)


def test_a_prefix_is_cached_for_each_salt(respond, request):
    def cached(salt):
        response = respond(input="z" * 200, max_output_tokens=1, extra_body={"cache_salt": request.node.name + salt})
        return response.usage.input_tokens_details.cached_tokens

    assert [cached(salt) > 100 for salt in "aab"] == [False, True, False]


def test_the_reasoning_effort_reaches_the_chat_template(respond):
    asked = {"reasoning": {"effort": "none", "summary": "auto"}, "extra_body": {"chat_template_kwargs": {"a": 1}}}
    variables = json.loads(respond("mirror", input="a", **asked).output_text)
    assert variables == {"reasoning_effort": "none", "enable_thinking": False, "a": 1}


def test_an_empty_answer_is_still_a_message(respond):
    response = respond(input="Hi", extra_body={"logit_bias": {"64": 100}, "stop": "a"})  # the token of "a"
    assert (response.status, [each.type for each in response.output], response.output_text) == (
        "completed",
        ["message"],
        "",
    )


def test_items_become_a_chats_messages(respond):
    def parts(kind, *texts):
        return [{"type": kind, "text": text} for text in texts]

    items = [
        {"role": "developer", "content": "Be kind."},
        {"type": "message", "role": "user", "content": parts("input_text", "one", "two")},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": parts("reasoning_text", "Hm.")},
        {"id": "msg_1", "role": "assistant", "status": "completed", "content": parts("output_text", "Wait.")},
        CALL,
        CALL | {"call_id": "c2"},
        OUTPUT,
        OUTPUT | {"call_id": "c2", "output": parts("input_text", "warm")},
        {"type": "reasoning", "id": "rs_2", "summary": [], "encrypted_content": "x"},
        {"role": "assistant", "content": "Fine."},
        user("Thanks."),
    ]
    messages = json.loads(respond("mirror", instructions="Be brief.", input=items).output_text)
    assert [(each["role"], each["content"]) for each in messages] == [
        ("system", "Be brief.\n\nBe kind."),
        ("user", "one\ntwo"),
        ("assistant", "Wait."),
        ("tool", "sunny"),
        ("tool", "warm"),
        ("assistant", "Fine."),
        ("user", "Thanks."),
    ]
    assert [each["id"] for each in messages[2]["tool_calls"]] == [each["tool_call_id"] for each in messages[3:5]]
    assert messages[2]["reasoning_content"] == "Hm."


def test_log_probabilities_cover_every_byte(respond, client):
    asked = {"input": "Hi", "max_output_tokens": 30}
    (part,) = respond(include=["message.output_text.logprobs"], top_logprobs=2, **asked).output[0].content
    chat = client.chat.completions.create(
        model="tiny", messages=[user("Hi")], max_tokens=30, temperature=0, logprobs=True
    )
    assert [each.logprob for each in part.logprobs] == pytest.approx(
        [each.logprob for each in chat.choices[0].logprobs.content], abs=1e-4
    )
    assert bytes(byte for each in part.logprobs for byte in each.bytes).decode(errors="replace") == part.text
    assert {len(each.top_logprobs) for each in part.logprobs} == {2}
    assert respond(include=["reasoning.encrypted_content"], **asked).output[0].content[0].logprobs == []


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"weather", "time"}),
        ({"type": "function", "name": "time"}, {"time"}),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "time"}]}, {"time"}),
    ],
)
def test_a_tool_that_is_chosen_is_called(respond, choice, names):
    response = respond("smol", input=QUESTION, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    (call,) = response.output
    assert (response.status, call.status, call.name in names) == ("completed", "completed", True)
    assert json.loads(call.arguments)["city"] in ("Paris", "Rome")
    assert response.to_dict()["tool_choice"] == choice
    assert [each.name for each in response.tools] == ["weather", "time"]


def test_no_tool_is_called_if_the_choice_is_none(respond):
    response = respond(input=QUESTION, tools=TOOLS, tool_choice="none", max_output_tokens=3)
    assert [each.type for each in response.output] == ["message"]


def test_the_client_parses_text_and_calls_whole_or_streamed(client):
    asked = {"model": "smol", "input": QUESTION, "temperature": 0, "max_output_tokens": 60}
    place = client.responses.parse(text_format=Place, **asked).output_parsed
    with client.responses.stream(text_format=Place, **asked) as stream:
        assert (type(place), stream.get_final_response().output_parsed) == (Place, place)

    asked |= {"tools": [openai.pydantic_function_tool(Place)], "tool_choice": "required", "parallel_tool_calls": False}
    first = client.responses.parse(**asked)
    assert isinstance(first.output[0].parsed_arguments, Place)
    result = OUTPUT | {"call_id": first.output[0].call_id}
    messages = json.loads(client.responses.create(model="mirror", input=[*first.output, result]).output_text)
    assert [each["role"] for each in messages] == ["assistant", "tool"]


def test_json_mode_gives_an_object(respond):
    response = respond(input="Hi", text={"format": {"type": "json_object"}}, max_output_tokens=8)
    assert (response.output_text.lstrip()[0], response.text.format.type) == ("{", "json_object")


def test_truncation_drops_the_oldest_turns_only_if_asked(respond):
    old = [user("x" * CONTEXT), CALL, OUTPUT, user("y" * CONTEXT), {"role": "assistant", "content": "y"}]
    recent = [user("one"), {"role": "assistant", "content": "two"}, user("three")]
    asked = {"instructions": "Be brief.", "max_output_tokens": 5}
    cut, short = respond(input=old + recent, truncation="auto", **asked), respond(input=recent, **asked)
    assert (cut.output_text, cut.usage.input_tokens) == (short.output_text, short.usage.input_tokens)
    for too_long in ({"input": old + recent}, {"input": [*recent, user("x" * CONTEXT)], "truncation": "auto"}):
        with pytest.raises(openai.BadRequestError) as caught:
            respond(**asked, **too_long)
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")


def test_a_large_input_arrives_whole(respond):
    items = [user(f"{number} " * 100) for number in range(2000)]
    assert json.loads(respond("mirror", input=items).output_text) == items


@pytest.mark.parametrize(
    ("asked", "name", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing; send the earlier"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing; send the earlier"),
        ({"background": True}, "background", "stream it"),
        ({"prompt": {"id": "p"}}, "prompt", "send the prompt's text"),
        ({"input": None}, "input", "'input' is required"),
        ({"input": []}, "input", "has no message"),
        ({"input": ["a"]}, "input[0]", "Expected `object`"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "send the item itself"),
        ({"input": [user("a"), {"id": "msg_1"}]}, "input[1]", "send the item itself"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "send only message"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input[0]", r"input\[0\].role"),
        ({"input": [user([{"type": "input_image", "image_url": "data:,"}])]}, "input[0].content[0]", "only text"),
        ({"input": [user([{"type": ["input_text"]}])]}, "input[0].content[0]", "only text"),
        ({"input": [OUTPUT]}, "input[0]", "send the function_call item before it"),
        ({"input": [CALL | {"arguments": {}}]}, "input[0]", r"input\[0\].arguments"),
        ({"messages": [user("a")]}, "messages", "here it is 'input'"),
        ({"tools": [TOOLS[0], {"type": "web_search"}]}, "tools[1]", "run it in your program"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0]", "has a chat's form"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "has 'weather', 'time'"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
        ({"tool_choice": "required"}, None, "no tools to call"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text", "missing required field `schema`"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "x"}}}}, None, "schema"),
        ({"model": "mirror", "text": {"format": {"type": "json_object"}}}, "text.format", "'text.format' is not"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "ask for it in 'instructions'"),
        ({"response_format": {"type": "json_object"}}, "response_format", "text.format"),
        ({"max_tokens": 5}, "max_tokens", "max_output_tokens"),
        ({"max_output_tokens": 0}, "max_output_tokens", "from 1 to"),
        ({"max_output_token": 1}, "max_output_token", "did you mean 'max_output_tokens'"),
        ({"temperature": "hot"}, "temperature", "Expected `float`"),
        ({"metadata": {"a": 1}}, "metadata", "Expected `str`"),
        ({"model": "mirror", "include": ["message.output_text.logprobs"]}, "include", "no output 'logprobs'"),
    ],
)
def test_what_is_wrong_or_needs_storage_is_refused_by_name(server, asked, name, words):
    body = {"model": "tiny", "input": "a", "max_output_tokens": 1, "stream": True} | asked
    reply = server.post("/v1/responses", body, {"x-api-key": KEY})
    assert (reply.status, reply.error["param"]) == (400, name), reply.body
    assert re.search(words, reply.error["message"]), reply.body


def test_nothing_is_stored_and_the_route_needs_the_key(client):
    response = client.responses.create(model="mirror", input="a", store=True)
    for call in (client.responses.retrieve, client.responses.delete, client.conversations.retrieve):
        with pytest.raises(openai.NotFoundError, match=r"stores nothing.* in \\?'input"):
            call(response.id)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").responses.create(model="mirror", input="a")


def test_an_error_in_the_middle_of_a_stream_fails_the_response(client, connection):
    with client.responses.with_streaming_response.create(model="mirror", input="!", stream=True) as reply:
        *_, error, failed = read_events(reply.text())
    assert (error.code, error.message, failed.response.error.message) == ("server_error", "bang", "bang")
    assert (json.loads(failed.response.output_text), failed.response.output[0].status) == ([user("!")], "incomplete")
    with pytest.raises(agents.ModelBehaviorError, match="bang"):
        run_agent(connection, agents.Agent("Mirror"), "!", model="mirror", streams=True)


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_frees_its_place(client, server, streams):
    def running():
        return int(re.search(r'despina_llm_running_requests\S+"tiny"\S* (\d+)', server.metrics())[1])

    if streams:
        with client.responses.create(model="tiny", input="a", stream=True):
            wait_for(lambda: running() == 1)
    else:
        with pytest.raises(openai.APITimeoutError):
            client.responses.create(model="tiny", input="a", timeout=0.5)
    wait_for(lambda: running() == 0, seconds=10)


def run_agent(connection, agent, items, kind=agents.OpenAIResponsesModel, model="smol", streams=False):
    async def run():
        async with openai.AsyncOpenAI(**connection) as client:
            settings = agents.ModelSettings(temperature=0, max_tokens=50)
            config = agents.RunConfig(model=kind(model, client), model_settings=settings, tracing_disabled=True)
            if not streams:
                return await agents.Runner.run(agent, items, run_config=config)
            result = agents.Runner.run_streamed(agent, items, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run())


either_route = pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
whole_or_streamed = pytest.mark.parametrize("streams", [False, True])
MUST_CALL = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False)


@either_route
@whole_or_streamed
def test_an_agent_calls_a_tool_answers_and_goes_on(connection, kind, streams):
    asked = []

    @agents.function_tool
    def weather(city: City) -> str:
        """Tell the weather in a city."""
        asked.append(city)
        return f"It is 23 degrees in {city}."

    agent = agents.Agent(
        "Forecaster", instructions="Answer in one sentence.", tools=[weather], model_settings=MUST_CALL
    )
    result = run_agent(connection, agent, QUESTION, kind, streams=streams)
    assert asked == ["Paris"]

    later = run_agent(connection, agents.Agent("Mirror"), [*result.to_input_list(), user("Thanks.")], kind, "mirror")
    messages = json.loads(later.final_output)
    assert [each["role"] for each in messages] == ["user", "assistant", "tool", "assistant", "user"]
    assert [each["content"] for each in messages[2:4]] == ["It is 23 degrees in Paris.", result.final_output]


@either_route
@whole_or_streamed
def test_an_agent_hands_off_to_one_with_an_output_type(connection, kind, streams):
    forecaster = agents.Agent("forecaster", output_type=Place)
    triage = agents.Agent("triage", handoffs=[forecaster], model_settings=MUST_CALL)
    result = run_agent(connection, triage, QUESTION, kind, streams=streams)
    assert (result.last_agent, type(result.final_output)) == (forecaster, Place)


@whole_or_streamed
def test_langchain_calls_a_tool_and_parses_an_answer(connection, streams):
    @tool
    def weather(city: City) -> str:
        """Tell the weather in a city."""
        return f"It is 23 degrees in {city}."

    with openai.DefaultHttpxClient() as http:
        settings = {"use_responses_api": True, "temperature": 0, "max_tokens": 50, "streaming": streams}
        model = ChatOpenAI(model="smol", http_client=http, **settings, **connection)
        messages = [SystemMessage("Answer in one sentence."), HumanMessage(QUESTION)]
        first = model.bind_tools([weather], tool_choice="weather", parallel_tool_calls=False).invoke(messages)
        (call,) = first.tool_calls
        assert (call["name"], call["args"]) == ("weather", {"city": "Paris"})
        second = model.bind_tools([weather], tool_choice="none").invoke([*messages, first, weather.invoke(call)])
        assert (bool(second.text), second.tool_calls) == (True, [])
        assert second.usage_metadata["output_tokens"] > 0
        assert isinstance(
            model.with_structured_output(Place).invoke([*messages, second, HumanMessage("Where?")]), Place
        )
