"""The flags of Triton's OpenAI front end."""

import pytest

from despina.engine.options import ChatOptions
from despina.flags.serve import parse_options
from despina.frontends.endpoint_options import Address


def options(flags):
    return parse_options(["--model-repository=models", *flags.split()])


def test_its_spellings_mean_what_ours_do():
    theirs = "--host ::1 --kserve-http-port 1 --kserve-grpc-port 2 --tritonserver-log-verbose-level 1"
    ours = "--http-address ::1 --grpc-address ::1 --http-port 1 --grpc-port 2 --log-verbose 1"
    assert options(f"{theirs} --enable-kserve-frontends") == options(ours)


def test_the_port_is_on_the_http_ports_address_and_is_not_opened_twice():
    assert options("--host 127.0.0.1 --openai-port 9000").endpoints.openai == Address("127.0.0.1", 9000)
    assert options("--allow-http=false --openai-port 8000").endpoints.openai == Address("0.0.0.0", 8000)
    assert options("--openai-port 8000").endpoints.openai is None


def test_the_chat_settings_are_read_at_the_start(tmp_path):
    (file := tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbf{{ messages }}")
    parsed = options(f"--tokenizer org/name --chat-template {file} --default-max-tokens 5 --lora-separator +")
    assert parsed.engine.chat == ChatOptions("org/name", "{{ messages }}", 5, "+")


@pytest.mark.parametrize("flag", ["--backend vllm", "--tool-call-parser llama3", "--uvicorn-log-level info"])
def test_a_flag_that_is_not_needed_gets_one_warning(flag):
    (warning,) = options(flag).warnings
    assert warning.startswith(f"{flag.split()[0]} has no effect")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--chat-template absent.jinja", "cannot read 'absent.jinja'"),
        ("--openai-restricted-api hush key value", "its APIs are"),
        ("--openai-restricted-api health key=hush value", "takes APIS HEADER VALUE"),
        ("--openai-restricted-api health a hush --openai-restricted-api health b hush", "restricted twice"),
        ("--openai-port 1 --allow-http=false --http-use-ssl=true", "takes its TLS from the HTTP port"),
    ],
)
def test_a_wrong_flag_is_refused_without_its_secret(flags, said):
    with pytest.raises(ValueError, match=said) as caught:
        options(flags)
    assert "hush" not in str(caught.value)
