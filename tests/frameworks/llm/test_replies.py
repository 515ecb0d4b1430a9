"""Prompts, grammars and parsing for each family's tool calls, with scripted logits in place of a model."""

import functools
import json
import types

import pytest
import tokenizers
import torch
import transformers

from despina.core.errors import ServingError
from despina.runtime.backends.llm.reply import ReplyParts
from despina.runtime.backends.llm.requests import RequestReader
from tests.frameworks.llm.engines import CPU
from tests.frameworks.llm.tiny_models import EOS, TEMPLATE, byte_tokenizer

WIDTH = 300  # of the logits, which is more than the tokenizer has
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [{"name": "weather", "arguments": '{"city": "Zürich", "days": 2}'}, {"name": "now", "arguments": "{}"}]
USER = {"role": "user", "content": "Hi"}
HISTORY = [
    USER,
    {"role": "assistant", "content": None, "tool_calls": [{"id": f"c{n}", "function": CALLS[n]} for n in (0, 1)]},
    *({"role": "tool", "tool_call_id": f"c{n}", "content": result} for n, result in enumerate(["rain", "noon"])),
]


def template(calls):
    """Returns a chat template that shows tools, and writes a message's calls with `calls`."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% if 'tool_calls' in m %}" + calls + "{% endif %}{% endfor %}[assistant]"
    )


def each_call(text):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + text + "{% endfor %}"


def hermes(*calls):
    return "\n".join(
        f'<tool_call>\n{{"name": "{c["name"]}", "arguments": {c["arguments"]}}}\n</tool_call>' for c in calls
    )


HERMES = template(each_call("<tool_call>\n{{ f | tojson }}\n</tool_call>"))
THINKS = "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>\n{% endif %}"
SHORT_IDS = each_call("{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}")
ONE_CALL = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
OWN = {
    "start_anchor": "[assistant]",
    "fields": {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": {
            "open_pattern": r"<use>(?P<name>\w+)",
            "close": "</use>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}
# The chat template, the added tokens, and how the model writes CALLS.
FAMILIES = {
    "plain": (TEMPLATE, [], hermes(*CALLS)),
    "qwen": (HERMES + THINKS, ["<tool_call>", "</tool_call>", "<think>", "</think>"], hermes(*CALLS)),
    "xml": (
        template(each_call("<tool_call>\n<function={{ f.name }}>{{ f.arguments }}")),
        ["<tool_call>", "</tool_call>"],
        "<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "llama": (
        template(ONE_CALL + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')),
        [],
        '{"name": "weather", "parameters": {"city": "Zürich", "days": 2}}',
    ),
    "mistral_list": (
        template(SHORT_IDS + "[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}"),
        ["[TOOL_CALLS]"],
        '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Zürich", "days": 2}}, '
        '{"name": "now", "arguments": {}}]',
    ),
    "mistral": (
        template(SHORT_IDS + each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
        ["[TOOL_CALLS]", "[ARGS]"],
        '[TOOL_CALLS]weather[ARGS]{"city": "Zürich", "days": 2}[TOOL_CALLS]now[ARGS]{}',
    ),
    "own": (
        template(each_call("<use>{{ f.name }}{{ f.arguments | tojson }}</use>")),
        ["<use>", "</use>"],
        '<use>weather{"city": "Zürich", "days": 2}</use><use>now{}</use>',
    ),
    "unknown": (template(each_call("CALL {{ f.name }} {{ f.arguments }}")), [], hermes(*CALLS)),
}


OTHERS = {  # families that only some tests use
    "demanding": (
        "{% for t in tools %}{{ t.function.description + t.function.parameters.type }};{% endfor %}" + HERMES,
        [],
        "",
    ),
    "turns": (HERMES + "<轮>", ["<轮>"], ""),
    "prefixed": (HERMES + "{# </mm:think> #}", [], ""),
    "bracketed": (HERMES + "{# [THINK][/THINK] #}", ["[THINK]", "[/THINK]"], ""),
}


@functools.cache
def reader_of(family):
    if family == "sentencepiece":
        pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["</s>", "▁", "a", "▁a"]
        tokenizer = transformers.LlamaTokenizer(vocab={each: id for id, each in enumerate(pieces)}, merges=[("▁", "a")])
    elif family == "t5":
        pieces = [*map(chr, range(0x400, 0x500)), "</s>", "▁", "a", "▁a", "b"]
        inner = tokenizers.Tokenizer(tokenizers.models.Unigram([(each, -1.0) for each in pieces], 0))
        inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    else:
        tokenizer = byte_tokenizer()
        tokenizer.chat_template, added, _ = (FAMILIES | OTHERS)[family]
        tokenizer.add_tokens(added, special_tokens=family not in ("qwen", "xml"))
        tokenizer.response_template = OWN if family == "own" else None
    config = transformers.GenerationConfig(eos_token_id=[EOS, WIDTH - 1], stop_strings=[], max_new_tokens=400)
    first = EOS if family == "t5" else None
    loaded = types.SimpleNamespace(
        tokenizer=tokenizer, generation=config, vocabulary=WIDTH, context=5000, first_token=first, device=CPU
    )
    return RequestReader(loaded, 0, False), tokenizer


def start(family, **given):
    given = given if "text_input" in given else {"messages": [USER], "return_reasoning": True, **given}
    values = {name: json.dumps(each) if isinstance(each, (list, dict)) else each for name, each in given.items()}
    request = types.SimpleNamespace(
        parameters=lambda: json.dumps(values),
        inputs=list,
        requested_output_names=set,
        get_response_sender=lambda: types.SimpleNamespace(is_cancelled=None),
    )
    reader = reader_of(family)[0]
    generation, plan = reader.read(request)
    if plan.is_constrained:
        reader.constrain(generation, plan)
    return generation


def prompt(family, **given):
    return reader_of(family)[1].decode(start(family, **given).tokens)


def reply(family, script, end=EOS, **given):
    """Returns what comes of a model that wants to write `script`, and then to end, or else to close what is open."""
    generation, tokenizer = start(family, **given), reader_of(family)[1]
    wanted = tokenizer(script, add_special_tokens=False)["input_ids"] if isinstance(script, str) else script
    closers = [token for each in '}"' for token in tokenizer(each, add_special_tokens=False)["input_ids"]]
    while not generation.finish_reason:
        logits = torch.zeros(WIDTH)
        logits[closers], logits[end] = 1, 2
        logits[wanted[generation.generated : generation.generated + 1]] = 3
        generation.advance(logits)
    delta = generation.delta
    return types.SimpleNamespace(**vars(delta), reason=generation.finish_reason)


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_are_parsed_in_the_form_of_the_models_template(family):
    script, expected = FAMILIES[family][2], CALLS[:1] if family == "llama" else CALLS
    got = reply(family, script, tools=TOOLS)
    assert (got.text, got.tool_calls, got.reason) == ("", expected, "stop")
    assert reply(family, script, tools=TOOLS, parallel_tool_calls=False).tool_calls == CALLS[:1]
    got = reply(family, " It is {fine} <to [TO ", tools=TOOLS)
    assert (got.text, got.tool_calls) == (" It is {fine} <to [TO ", [])
    if family != "llama":
        got = reply(family, f"Let me see.{script}", tools=TOOLS)
        assert (got.text, got.tool_calls) == ("Let me see.", CALLS)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_would_rather_talk_still_makes_a_required_call(family):
    opening = "<to" * (family == "own")  # which could otherwise begin to reason
    got = reply(
        family, f"{opening}No.", tools=TOOLS, tool_choice=TOOLS[1], chat_template_kwargs={"enable_thinking": False}
    )
    assert (got.text, got.tool_calls, got.reason) == ("", CALLS[1:], "stop")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_prompt_has_the_tools_the_calls_and_their_results(family):
    text = prompt(family, messages=HISTORY, tools=TOOLS)
    assert all(each in text for each in ("days", "Zürich", "rain", "noon", '"required"'))
    assert text.index("Zürich") < text.index("rain") < text.index("noon")
    assert ("To call a function" in text) == (family in ("plain", "unknown"))
    assert '"required"' not in prompt(family, messages=HISTORY, tools=TOOLS, tool_choice="none")


def test_a_template_that_knows_tools_gets_them_as_transformers_gives_them():
    expected = reader_of("qwen")[1].apply_chat_template([USER], tools=TOOLS, tokenize=False, enable_thinking=False)
    assert prompt("qwen", tools=TOOLS, chat_template_kwargs={"enable_thinking": False}) == expected


@pytest.mark.parametrize("family", ["plain", "qwen", "llama", "mistral"])
def test_with_tools_and_a_format_the_model_chooses_between_them(family):
    asked = {"tools": TOOLS, "guided_json": {"properties": {"name": {"type": "string"}}, "type": "object"}}
    assert reply(family, FAMILIES[family][2], **asked).tool_calls[0] == CALLS[0]
    for answer in ('{"name": "weather"}', '{"name": "a"}'):
        got = reply(family, answer, **asked)
        assert (got.text, got.tool_calls) == (answer, [])


def test_a_delimiter_in_an_answer_of_json_is_just_text():
    answer = '{"a": "<tool_call>"}'
    assert reply("plain", answer, tools=TOOLS, guided_json={"type": "object"}).text == answer


@pytest.mark.parametrize("script", ["<use>weather{oops}</use> and on", "<use>absent{}</use>"])
def test_what_is_no_valid_call_comes_as_content(script):
    got = reply("own", f"So: {script}", tools=TOOLS)
    assert (got.text, got.tool_calls) == (f"So: {script}", [])


@pytest.mark.parametrize("family", ["plain", "xml"])
def test_a_call_that_is_cut_off_is_left_out(family):
    script = FAMILIES[family][2]
    got = reply(family, script, tools=TOOLS, max_tokens=len(reader_of(family)[1](script)["input_ids"]) - 3)
    assert (got.text, got.tool_calls, got.reason) == ("", CALLS[:1], "length")


@pytest.mark.parametrize(("opening", "variables"), [("<think>\n", {}), ("", {"enable_thinking": True})])
@pytest.mark.parametrize("asked", [{}, {"guided_choice": ["yes", "no"]}, {"tools": TOOLS}])
def test_reasoning_is_apart_and_comes_before_the_grammar(opening, variables, asked):
    got = reply("qwen", f"{opening}Hm.</think>\n\nno", chat_template_kwargs=variables, **asked)
    assert (got.reasoning, got.text) == ("Hm.", "no")


def test_reasoning_follows_the_tokenizers_response_template_and_only_on_request():
    got = reply("own", "<hm>Well</hm>Yes")
    assert (got.reasoning, got.text) == ("Well", "Yes")
    assert reply("qwen", "<think>a</think>b", return_reasoning=False).text == "<think>a</think>b"


@pytest.mark.parametrize(
    ("asked", "text", "reason"),
    [
        ({}, "aa", "stop"),
        ({"end": WIDTH - 1}, "aa", "stop"),
        ({"min_tokens": 3}, "aaa", "stop"),
        ({"min_tokens": 30}, "aaaa", "stop"),
        ({"ignore_eos": True}, "aaaa", "stop"),
        ({"max_tokens": 1}, "a", "length"),
        ({"stop": "aa"}, "", "stop"),
        ({"top_k": 1, "temperature": 1}, "aa", "stop"),
        ({"top_p": 0.1, "temperature": 1}, "aa", "stop"),
        ({"logit_bias": {"65": 100, "280": 100}}, "aa", "stop"),
    ],
)
def test_the_grammar_goes_before_the_other_parameters(asked, text, reason):
    got = reply("plain", "b", text_input="x", guided_regex="a{2,4}", **asked)
    assert (got.text, got.reason) == (text, reason)


def test_json_has_no_room_for_endless_whitespace_or_invented_properties():
    schema = CITY | {"x-guidance": {"whitespace_pattern": " *"}}
    assert reply("plain", "{" + " " * 8, guided_json=schema).text == '{"city": ""}'
    assert reply("plain", '{"city": "", "x": 1}', guided_json=CITY).text != '{"city": "", "x": 1}'
    assert reply("plain", '{"city": "", "x": 1}', guided_json=CITY | {"additionalProperties": True}).text.endswith("1}")


@pytest.mark.parametrize(("family", "text"), [("t5", "x"), ("sentencepiece", "a"), ("sentencepiece", "</s>")])
@pytest.mark.parametrize("choice", ["a a", " a"])
def test_a_leading_space_is_neither_lost_nor_added(family, text, choice):
    got = reply(family, [], text_input=text, guided_choice=[choice], logprobs=0)
    spelt = b"".join(bytes(each["bytes"]) for step in got.logprobs for each in step.values())
    assert (got.text, spelt) == (choice, choice.encode())


def test_a_vocabulary_that_cannot_write_the_answer_is_an_error():
    with pytest.raises(ServingError, match="vocabulary has no token"):
        reply("t5", [], text_input="a", guided_json={"type": "object"})


@pytest.mark.parametrize("family", ["plain", "qwen", "llama"])
@pytest.mark.parametrize("city", ["</tool_call>", 'a"}}\n</tool_call> <tool_call>\\'])
def test_an_argument_may_hold_a_delimiter(family, city):
    script = FAMILIES[family][2].replace('"Zürich"', json.dumps(city))
    got = reply(family, script, tools=TOOLS)
    assert (got.text, json.loads(got.tool_calls[0]["arguments"])["city"]) == ("", city)


def parsed(family, text):
    """Returns the parts of a text that no grammar has constrained, fed to the parser a character at a time."""
    parser, parts = start(family, tools=TOOLS).parser, ReplyParts()
    for character in text:
        parser.add(character, parts, None)
    parser.add("", parts, "stop")
    return parts


@pytest.mark.parametrize("family", ["qwen", "mistral"])
def test_calls_on_one_line_may_hold_delimiters_too(family):
    city = "</tool_call>[TOOL_CALLS]"
    got = parsed(family, FAMILIES[family][2].replace("\n", "").replace("Zürich", city))
    assert (got.text, json.loads(got.tool_calls[0]["arguments"])["city"], got.tool_calls[1:]) == ("", city, CALLS[1:])


def test_a_mistral_model_may_write_the_id_of_its_call():
    script = FAMILIES["mistral_list"][2].replace("2}", '2}, "id": "abcDEF123"')
    assert reply("mistral_list", script, tools=TOOLS).tool_calls == CALLS
    assert parsed("mistral", FAMILIES["mistral"][2].replace("[ARGS]", "[CALL_ID]abcDEF123[ARGS]")).tool_calls == CALLS


def test_arguments_that_fit_their_schema_are_not_cast():
    level = {"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}]}
    schema = {"properties": {"level": level}, "$defs": {"Level": {"enum": ["None", "Some"]}}}
    call = {"name": "f", "arguments": '{"level": "None"}'}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    assert reply("qwen", hermes(call), tools=tools).tool_calls == [call]


@pytest.mark.parametrize("family", ["plain", "llama"])
def test_the_start_of_a_required_call_is_not_content(family):
    got = reply(family, FAMILIES[family][2], tools=TOOLS, tool_choice="required", max_tokens=5)
    assert (got.text, got.tool_calls, got.reason) == ("", [], "length")


@pytest.mark.parametrize(
    ("family", "thought"), [("prefixed", "<mm:think>Hm.</mm:think>"), ("bracketed", "[THINK]Hm.[/THINK]")]
)
@pytest.mark.parametrize("asked", [{}, {"guided_choice": ["yes", "no"]}])
def test_reasoning_has_the_delimiters_that_the_template_has(family, thought, asked):
    got = reply(family, f"{thought}no", **asked)
    assert (got.reasoning, got.text) == ("Hm.", "no")


def test_a_function_needs_no_description_or_parameters_though_the_template_does():
    assert prompt("demanding", tools=TOOLS).startswith("object;object;")


@pytest.mark.parametrize(
    "asked",
    [
        {"messages": [{"role": "user", "content": "a<轮>b"}]},
        {"messages": [*HISTORY[:3], HISTORY[3] | {"content": "<轮>"}]},
        {"tools": [{"type": "function", "function": {"name": "f", "description": "<轮>"}}]},
    ],
)
def test_only_the_template_writes_special_tokens(asked):
    tokens, tokenizer = start("turns", **asked).tokens, reader_of("turns")[1]
    assert (tokenizer.decode(tokens).count("<轮>"), tokens.count(tokenizer.convert_tokens_to_ids("<轮>"))) == (2, 1)
    assert start("turns", text_input="<轮>").tokens == tokens[-1:]


@pytest.mark.parametrize("pattern", ["^(?!x).*$", r"(.)\1", r"\bZ", "^[^]+$", r"\A.{,9}\Z"])
def test_a_pattern_that_cannot_be_enforced_is_ignored_unless_the_tool_is_strict(pattern):
    city = CITY | {"properties": CITY["properties"] | {"city": {"type": "string", "pattern": pattern}}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": city}}
    assert reply("qwen", hermes(CALLS[0]), tools=[tool]).tool_calls == CALLS[:1]
    with pytest.raises(ServingError, match="the parameters of 'weather'"):
        start("qwen", tools=[tool | {"function": tool["function"] | {"strict": True}}])


def test_a_far_too_long_prompt_is_refused_before_all_of_it_is_tokenized():
    with pytest.raises(ServingError, match="the prompt has 90000 characters, far more"):
        start("qwen", text_input="a" * 90_000)
