"""The tokenizer and the end tokens that a GGUF file's metadata gives."""

import logging

import gguf
import pytest

from despina.runtime.backends.llm.gguf_model import GgufModel
from despina.runtime.backends.llm.gguf_tokenizer import load_gguf_tokenizer
from tests.frameworks.llm.tiny_models import byte_tokenizer

TYPE = gguf.TokenType
BEGIN, USER = "<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5cUser\uff5c>"  # DeepSeek's
TOKENS = dict.fromkeys([*byte_tokenizer().convert_ids_to_tokens([*range(256)]), "ĠĠ", "word"], TYPE.NORMAL)
TOKENS |= dict.fromkeys([BEGIN, "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"], TYPE.CONTROL)
TOKENS |= {USER: TYPE.USER_DEFINED, "[PAD263]": TYPE.UNUSED}
ID = {text: number for number, text in enumerate(TOKENS)}


def open_model(folder, kind, adds_bos=None):
    writer = gguf.GGUFWriter(folder / "m.gguf", "llama")
    writer.add_context_length(64)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(kind)
    writer.add_token_list([*TOKENS])
    writer.add_token_types([*TOKENS.values()])
    writer.add_token_merges(["Ġ Ġ"])
    writer.add_bos_token_id(ID[BEGIN])
    writer.add_eos_token_id(ID["<|eot_id|>"])
    if adds_bos is not None:
        writer.add_add_bos_token(adds_bos)
    writer.add_chat_template([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return GgufModel([folder / "m.gguf"])


@pytest.mark.parametrize(
    ("kind", "adds_bos", "text", "expected"),
    [
        ("llama-bpe", None, "word", [BEGIN, "word"]),
        ("llama-bpe", False, "word", ["word"]),
        ("qwen2", None, "word", [*"word"]),
        ("deepseek-r1-qwen", True, f"{USER}a", [BEGIN, USER, "a"]),
        ("smollm", None, "  1", ["ĠĠ", "1"]),
        ("gpt-2", None, "<|endoftext|>", [*"<|endoftext|>"]),
    ],
)
def test_text_gets_the_tokens_that_the_kind_of_tokenizer_implies(kind, adds_bos, text, expected, tmp_path):
    tokenizer = load_gguf_tokenizer(open_model(tmp_path, kind, adds_bos))
    assert tokenizer(text)["input_ids"] == [ID[each] for each in expected]
    assert tokenizer.decode([*(ID[each] for each in expected), ID["[PAD263]"]], skip_special_tokens=True) == text


def test_all_end_tokens_and_templates_are_found_and_an_unknown_kind_is_named(tmp_path, caplog):
    model = open_model(tmp_path, "novel")
    with caplog.at_level(logging.WARNING, "despina"):
        assert load_gguf_tokenizer(model).chat_template == {"default": "plain", "tool_use": "tools"}
    assert "the unknown way 'novel'" in caplog.text and "the option `tokenizer`" in caplog.text
    assert model.generation_config().eos_token_id == [ID["<|end_of_text|>"], ID["<|eom_id|>"], ID["<|eot_id|>"]]
