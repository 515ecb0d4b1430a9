"""The text of a config: what is read, and what is said of the rest."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from despina.repository.config.faults import ConfigError
from despina.repository.config.parse.pbtxt import read_config
from despina.repository.config.to_json import to_json
from tests.unit.repository.model_folder import ModelFolder

# Each row has a config of a Python model, and what Triton 2.51 answered to GET /v2/models/NAME/config.
RECORDED = [json.loads(row) for row in Path(__file__).with_name("triton_configs.jsonl").read_text().splitlines()]

SAMPLE = '# für Bilder\nmax_batch_size: 8\nparameters { key: "note" value { string_value: "café" } }\n'


@pytest.mark.parametrize("row", RECORDED, ids=lambda row: row["case"])
def test_config_json_is_tritons_to_the_order_of_keys(tmp_path, row):
    definition = ModelFolder(tmp_path / row["json"]["name"]).write(row["pbtxt"]).define()
    assert json.dumps(definition.config.json) == json.dumps(row["json"])


def test_a_surrogate_pair_is_one_character(model):
    config = model.write(r'parameters { key: "a" value { string_value: "\ud83d\uDE00 \\ud83d" } }').define().config
    assert config.json["parameters"]["a"]["string_value"] == "\U0001f600 \\ud83d"


def test_floats_print_as_they_were_written(model):
    model.write("sequence_batching { direct { minimum_slot_utilization: 0.1 } }")
    config, _ = read_config(model.path / "config.pbtxt")
    assert to_json(config)["sequence_batching"]["direct"]["minimum_slot_utilization"] == 0.1


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(model, encoding, newline):
    config = model.write(SAMPLE.replace("\n", newline).encode(encoding)).define().config.json
    assert (config["max_batch_size"], config["parameters"]) == (8, {"note": {"string_value": "café"}})
    model.write((SAMPLE + "oops: 1").replace("\n", newline).encode(encoding)).assert_fault(4, "'oops'")


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16-le", 2), ("utf-16-be", 1), ("utf-32", 1)])
def test_no_other_encoding_is_guessed(model, encoding, line):
    model.write(SAMPLE.encode(encoding)).assert_fault(line, "save the file as UTF-8")


def test_a_comment_may_be_in_any_encoding(model):
    text = "# 画像の分類\nmax_batch_size: 8 # 表\n".encode("shift_jis")
    assert model.write(text).define().config.json["max_batch_size"] == 8


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("max_batchsize: 8", "did you mean 'max_batch_size'"),
        ("input { shape: [1] }", "write dims"),
        ("max_queue_delay_microseconds: 100", "move it inside dynamic_batching"),
        ("dynamic_batching { max_batch_size: 8 }", "to the top level"),
        ("inptu []", "does not parse"),
        ("input { data_type: TYPE_BYTES }", "write TYPE_STRING"),
        ("input { data_type: FP32 }", "write TYPE_FP32"),
        ("input { data_type: TYPE_FLOAT32 }", "write TYPE_FP32"),
        ('input { data_type: "TYPE_FP32" }', "without quotes"),
        ("input { data_type: 99 }", "TYPE_BOOL"),
        ("instance_group { kind: KIND_CPUS }", "did you mean 'KIND_CPU'"),
        ("input { dims: [None, 3] }", "-1 for a size that varies"),
        ("input { dims: [3 4] }", "need commas"),
        ("input { dims: (3, 4) }", "use [ and ]"),
        ("input { optional: yes }", "true or false"),
        ("input [{}, {},]", "cannot end in a comma"),
        ("input [{} {}]", "need commas"),
        ('input [ name: "X" ]', "put each item in { }"),
        ("input [{ ]", "add '}'"),
        ("input {", "never closed"),
        ("}", "closes nothing"),
        ("name: “m”", "'“' (U+201C) is not ASCII; retype it"),
        ("input { dims: [\N{EN DASH}1] }", "(U+2013) is not ASCII; retype it"),
        ("max_batch_size: 8 \ufeff", "(U+FEFF) is not ASCII"),
        ("max_batch_size: 8 \x1a", r"'\x1a' is outside a string; remove it"),
        ("name: m", 'write name: "m"'),
        ('name: "m', "does not end on its line"),
        ('"name": "m"', "as in JSON"),
        ('default_model_filename: "C:\\models"', "backslash"),
        ("max_batch_size = 8", "write ':'"),
        ("max_batch_size 8", 'Expected ":"'),
        ("max_batch_size: ${size}", "placeholder"),
        ("max_batch_size: 1e3", "whole number"),
        ("max_batch_size: [8]", "not a list"),
        ("max_batch_size: 8 max_batch_size: 4", "already set on line 2"),
        ("dynamic_batching: true", "takes a block"),
        ("dynamic_batching {} sequence_batching {}", "cannot stand with dynamic_batching"),
        ('parameters { key: "a" value: "b" }', "string_value"),
        ('parameters { a: "b" }', 'key: "NAME"'),
        ("// note", "start comments with #"),
    ],
)
def test_syntax_faults_name_their_line_and_fix(model, text, phrase):
    model.write(f'backend: "python"  # a comment with a " and a {{\n{text}\n').assert_fault(2, phrase)


def test_pasted_json(model):
    model.write(json.dumps({"name": "m", "max_batch_size": 8}, indent=2)).assert_fault(1, "looks like JSON")


def test_all_misspellings_are_reported_at_once_as_file_and_line(model):
    model.write("max_batch: 8\ninput [\n  { name: 'X' },\n  { data_type: FP32\n    dim: [1, 2] }\n]")
    with pytest.raises(ConfigError) as caught:
        model.draft()
    places = [line.partition(": ")[0] for line in caught.value.message.splitlines()]
    assert places == [f"{model.path}/config.pbtxt:{line}" for line in (1, 4, 5)]


def test_deep_nesting_is_a_fault_like_any_other(model):
    model.write("input {" * 5000 + "}" * 5000).assert_fault(1, "no field 'input'")


PIECES = [
    *"{}[]<>:,-\"'\\#\n",
    "",
    "0",
    "-1",
    "99",
    "1.5",
    "9" * 30,
    "input",
    "dims",
    "key",
    "value",
    "true",
    '"\\377"',
]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from([row["pbtxt"] for row in RECORDED if row["pbtxt"]]), st.data())
def test_a_damaged_config_loads_or_gets_faults_within_its_lines(text, data):
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(text)))
        text = text[:start] + data.draw(st.sampled_from(PIECES)) + text[start + data.draw(st.integers(0, 4)) :]
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert ModelFolder(Path(folder, "m")).write(text).define().config.json["name"] == "m"
        except ConfigError as error:
            assert error.faults
            assert all(1 <= fault.line <= text.count("\n") + 1 for fault in error.faults)


def test_escaped_backslashes_start_no_other_escape(model):
    config = model.write(r'parameters { key: "k" value { string_value: "C:\\users\\x1\\?\\é\47" } }').define().config
    assert config.json["parameters"]["k"]["string_value"] == "C:\\users\\x1\\?\\é'"
    model.write(r'name: "\777"').assert_fault(1, "backslash")
