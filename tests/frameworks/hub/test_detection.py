"""The task that a model's files and options give, and the refusal of those that we lack."""

import pytest

from despina.backend import BackendError
from despina.runtime.backends.hub.detection import detect_task
from despina.runtime.backends.llm.options import LlmOptions
from tests.frameworks.hub.tiny_encoders import write_files


def config(architecture, model_type="bert", **more):
    return {"config.json": {"architectures": [architecture], "model_type": model_type, "vocab_size": 9, **more}}


def saved_as(kind):
    return {"modules.json": [{"path": ""}], "config_sentence_transformers.json": {"model_type": kind}}


@pytest.mark.parametrize(
    ("files", "options", "task"),
    [
        (config("LlamaForCausalLM", "llama"), {}, "generate"),
        (config("BartModel", "bart", is_encoder_decoder=True), {}, "generate"),
        (config("ChatGLMModel", "chatglm", auto_map={"AutoModelForCausalLM": "x.Y"}), {}, "generate"),
        ({"config.json": {"architectures": ["EncoderDecoderModel"], "is_encoder_decoder": True}}, {}, "generate"),
        ({"q8/tiny-Q8_0.gguf": ""}, {}, "generate"),
        (config("BertModel"), {}, "embed"),
        (config("MPNetForMaskedLM") | {"modules.json": [{"path": ""}]}, {}, "embed"),
        (config("Qwen3ForCausalLM") | saved_as("SentenceTransformer"), {}, "embed"),
        (config("Qwen3ForCausalLM") | saved_as("CrossEncoder"), {}, "score"),
        (config("BertForSequenceClassification", id2label={"0": "x"}), {}, "score"),
        (config("WhisperForConditionalGeneration", "whisper"), {"runner": "generate"}, "transcription"),
        (config("Qwen3ForCausalLM") | saved_as("SentenceTransformer"), {"runner": "generate"}, "generate"),
        (config("LlamaForCausalLM"), {"runner": "pooling"}, "embed"),
        (config("LlamaForCausalLM"), {"convert": "classify"}, "score"),
        (config("BertForMaskedLM"), {"task": "embed"}, "embed"),
    ],
)
def test_the_task(tmp_path, files, options, task):
    assert detect_task(LlmOptions(str(write_files(tmp_path, files)), **options), tmp_path) == task


@pytest.mark.parametrize("name", ["org/model-GGUF:Q8_0", "./tiny.GGUF"])
def test_a_gguf_name_needs_no_files(tmp_path, name):
    assert detect_task(LlmOptions(name), tmp_path) == "generate"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (config("BertForTokenClassification"), 'token classification.*pipeline."token-classification"'),
        (config("BertForMaskedLM"), "masked language modelling.*`task: embed`"),
        (config("BertForSequenceClassification"), "classification into 2 labels"),
        (config("Wav2Vec2ForSequenceClassification", conv_dim=[1]), "input other than text"),
        (config("Wav2Vec2ForCTC"), "speech recognition other than Whisper"),
        (config("SpeechEncoderDecoderModel"), "speech recognition other than Whisper"),
        (config("ViTForImageClassification"), "image classification"),
        (config("VitsModel"), "text to speech"),
        ({"config.json": {"architectures": ["CLIPModel"]}}, r"other than text \(CLIPModel\)"),
        ({"config.json": {"architecture": "resnet18", "pretrained_cfg": {}}}, "timm.create_model"),
        (config("BertForMaskedLM") | saved_as("SparseEncoder"), "sparse embeddings"),
        (config("BertModel") | saved_as("ColBERT"), "multi-vector embeddings"),
        (config("BertModel") | {"onnx/model.onnx": ""}, "only in ONNX"),
        ({"adapter_config.json": {}}, "it is an adapter"),
        ({"config.json": []}, "config.json must hold a JSON object"),
        ({}, "has no config.json"),
    ],
)
def test_what_we_lack_is_refused_by_name(tmp_path, files, message):
    with pytest.raises(BackendError, match=message):
        detect_task(LlmOptions(str(write_files(tmp_path, files))), tmp_path)
