"""Quantized models in a real server, through the OpenAI client."""

import openai
import pytest

from tests.frameworks.llm.gguf_files import write_gguf
from tests.frameworks.llm.tiny_models import llm_model, save_tiny

CHAT = [{"role": "user", "content": "Tell me of the lighthouse, and of the ships that passed it."}]


@pytest.fixture(scope="module")
def served(serve_for_module, tmp_path_factory):
    folder, repository = tmp_path_factory.mktemp("weights"), tmp_path_factory.mktemp("models")
    file = write_gguf(save_tiny(folder / "tiny", "llama", hidden_size=64, head_dim=32), folder / "tiny.gguf")
    llm_model(repository, "int8", f"model: {folder / 'tiny'}\nquantization: int8")
    flags = ("--model-control-mode=explicit", "--load-model=*", f"--hub=file={file}")
    server = serve_for_module(repository, *flags)
    with openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="unused", max_retries=0) as client:
        yield server, client, repository


def chat(client, model, **extra):
    reply = client.chat.completions.create(model=model, messages=CHAT, max_tokens=20, temperature=0, extra_body=extra)
    return [each.message.content for each in reply.choices], reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("model", ["int8", "file"])
def test_a_chat_is_the_same_from_the_cache_and_can_be_constrained(served, model):
    client = served[1]
    (text,), cached = chat(client, model, cache_salt="first")
    assert (cached, chat(client, model, cache_salt="first", n=2)) == (0, ([text, text], 75))
    assert chat(client, model, guided_choice=["yes", "no"])[0] in (["yes"], ["no"])


def test_a_reload_gives_the_same_answers_from_an_empty_cache(served):
    server, client, repository = served
    before = chat(client, "int8", cache_salt="second")
    with (repository / "int8/1/model.yaml").open("a") as file:
        file.write("\nmax_num_seqs: 2")
    assert server.post("/v2/repository/models/int8/load").status == 200
    assert chat(client, "int8", cache_salt="second") == before
