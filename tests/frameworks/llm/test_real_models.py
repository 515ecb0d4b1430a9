"""The quickstarts, with the models that they name."""

import os
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.frameworks.llm.tiny_models import FLAN, SMOLLM, generated_text, llm_model, reference, require_download
from tests.support.server import Server

pytestmark = pytest.mark.timeout(600)

PROMPTS = ["The capital of France is", "Translate to German: How old are you?", "Ein Wort: " + "lang " * 300]


def answers_together(server, model):
    def answer(prompt):
        return server.post(f"/v2/models/{model}/generate", {"text_input": prompt, "max_tokens": 12}).json()

    with ThreadPoolExecutor(3) as pool:
        return [each["text_output"] for each in pool.map(answer, PROMPTS)]


def test_one_line_of_yaml_serves_a_decoder(serve, tmp_path):
    require_download(SMOLLM)
    llm_model(tmp_path, "smol", f"model: {SMOLLM}")
    server = serve(tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert answers_together(server, "smol") == [generated_text(SMOLLM, each, 12) for each in PROMPTS]

    messages = [{"role": "user", "content": "Say hello."}]
    prompt = reference(SMOLLM)[1].apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    with openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="none") as client:
        (choice,) = client.chat.completions.create(model="smol", messages=messages, temperature=0).choices
    assert (choice.message.content, choice.finish_reason) == (generated_text(SMOLLM, prompt, 100), "stop")
    assert "take turns" not in server.log
    assert_an_agent_loop_runs(server)


def assert_an_agent_loop_runs(server):
    """The model's template knows no tools."""
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the weather in a city", "parameters": city}
    asked = {"model": "smol", "tools": [{"type": "function", "function": function}], "temperature": 0, "max_tokens": 60}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    with openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="none") as client:
        message = client.chat.completions.create(messages=messages, **asked).choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, call.function.arguments) == ("get_weather", '{"city": "Paris"}')
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "sunny, 21 C"}]
        (choice,) = client.chat.completions.create(messages=messages, **asked).choices
    assert (choice.finish_reason, "sunny" in choice.message.content) == ("stop", True)


def test_the_flag_downloads_and_serves_an_encoder_decoder_and_leaves_nothing_behind(tmp_path):
    require_download(FLAN)
    (tmp_path / "tmp").mkdir()
    variables = {"HF_HUB_CACHE": str(tmp_path / "hub"), "TMPDIR": str(tmp_path / "tmp"), "CUDA_VISIBLE_DEVICES": ""}
    server = Server(tmp_path / "log", "--llm", FLAN, env=os.environ | variables)
    try:
        server.wait_until_serving()
        assert answers_together(server, "flan-t5-small") == [generated_text(FLAN, each, 12) for each in PROMPTS]
        reply = server.post("/v1/completions", {"model": FLAN, "prompt": "a " * 600})
        assert "tokens, but the model's context is 512 tokens" in reply.error["message"]
    finally:
        assert server.stop() == 0
    assert f"downloading {FLAN}: " in server.log
    assert "take turns" not in server.log
    assert not list((tmp_path / "tmp").glob("despina*"))
