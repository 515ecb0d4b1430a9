"""Tells a model's task from its files, and refuses by name a task that we lack."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from despina.backend import BackendError
from despina.core.errors import quote
from despina.core.model_names import is_gguf_name
from despina.runtime.backends.llm.hub import list_files, locate_configs, read_json
from despina.runtime.backends.llm.options import LlmOptions, local_folder

_OWN_MODEL = "serve it from a model.py that calls {}"
_PIPELINE = _OWN_MODEL.format('transformers.pipeline("{}")')
_AUTO_CLASS = _OWN_MODEL.format("transformers.{}")
_AS_EMBEDDER = "write `task: embed` in a model.yaml for the mean of its tokens' vectors"

# By how the name of a model's class ends: what it is for, and the advice.
_LACKING = {
    "ForTokenClassification": ("token classification", _PIPELINE.format("token-classification")),
    "ForQuestionAnswering": ("extractive question answering", _AUTO_CLASS.format("AutoModelForQuestionAnswering")),
    "ForMultipleChoice": ("multiple choice", _AUTO_CLASS.format("AutoModelForMultipleChoice")),
    "ForImageClassification": ("image classification", _PIPELINE.format("image-classification")),
    "ForObjectDetection": ("object detection", _PIPELINE.format("object-detection")),
    "Segmentation": ("image segmentation", _PIPELINE.format("image-segmentation")),
    "ForDepthEstimation": ("depth estimation", _PIPELINE.format("depth-estimation")),
    "ForAudioClassification": ("audio classification", _PIPELINE.format("audio-classification")),
    **dict.fromkeys(
        (
            *("ForCTC", "ForSpeechToText", "SpeechEncoderDecoderModel"),
            *("Speech2TextForConditionalGeneration", "MoonshineForConditionalGeneration"),
        ),
        ("speech recognition other than Whisper's", _PIPELINE.format("automatic-speech-recognition")),
    ),
    **dict.fromkeys(
        ("ForTextToSpeech", "VitsModel", "BarkModel", "MusicgenForConditionalGeneration"),
        ("text to speech or music", _PIPELINE.format("text-to-audio")),
    ),
    "VisionEncoderDecoderModel": ("image to text", _AUTO_CLASS.format("VisionEncoderDecoderModel")),
    "ColBERT": ("multi-vector embeddings", _OWN_MODEL.format("sentence_transformers.MultiVectorEncoder")),
    "ForMaskedLM": ("masked language modelling", f"{_PIPELINE.format('fill-mask')}, or {_AS_EMBEDDER}"),
    "ForPreTraining": ("pretraining", _AUTO_CLASS.format("AutoModelForPreTraining")),
}
_LACKING_ENCODERS = {"SparseEncoder": "sparse embeddings", "MultiVectorEncoder": "multi-vector embeddings"}
_WEIGHTS = (".safetensors", ".bin", ".gguf")
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "WithLMHead", "MTModel", "DecoderModel")


def detect_task(options: LlmOptions, folder: Path) -> str:
    """Returns "generate", "embed", "score" or "transcription": what the options say, or else the model's files."""
    if task := _stated_task(options):
        return task
    source = locate_configs(options, folder)
    config, modules = read_json(source / "config.json", dict), read_json(source / "modules.json", list)
    if not (config or modules):
        _require_gguf(options, folder)
        return "generate"
    if not any(file.suffix in _WEIGHTS for file in source.iterdir()):  # perhaps not yet downloaded
        _refuse_onnx_alone(options.model, list_files(options, folder))
    if config.get("model_type") == "whisper" and not _architecture(config).endswith("Classification"):
        return "transcription"
    if options.runner == "generate":
        return "generate"
    task = _task_of_modules(options.model, source, modules) if modules else _task_of_config(options, config)
    return "embed" if task == "generate" and options.runner == "pooling" else task


def task_without_download(options: LlmOptions, folder: Path) -> str | None:
    """Returns what `detect_task` does, or None if that would have to ask the Hub."""
    return detect_task(options, folder) if _stated_task(options) or local_folder(options.model, folder) else None


def _stated_task(options: LlmOptions) -> str | None:
    if options.task != "auto":
        return options.task
    if options.convert != "auto":
        return "score" if options.convert == "classify" else "embed"
    return "generate" if is_gguf_name(options.model) else None


def lacking_task(model: str, task: str, advice: str) -> BackendError:
    return BackendError(f"{quote(model)} is a model for {task}, which the llm backend does not serve; {advice}")


def _task_of_modules(model: str, source: Path, modules: list[Any]) -> str:
    """Returns the task of a model that sentence-transformers has saved."""
    kind = read_json(source / "config_sentence_transformers.json", dict).get("model_type")
    if kind == "ColBERT" or "pylate" in str(modules):
        kind = "MultiVectorEncoder"
    if kind in _LACKING_ENCODERS:
        raise lacking_task(model, _LACKING_ENCODERS[kind], _OWN_MODEL.format(f"sentence_transformers.{kind}"))
    return "score" if kind == "CrossEncoder" else "embed"


def _task_of_config(options: LlmOptions, config: Mapping[str, Any]) -> str:
    """Returns the task of a model that has only transformers' files."""
    model, name, own_classes = options.model, _architecture(config), config.get("auto_map") or ()
    has_text = "vocab_size" in config and not config.keys() & {"conv_dim", "num_mel_bins"}  # which hear
    if name.endswith("ForSequenceClassification") and has_text:
        labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        if labels != 1:
            raise lacking_task(model, f"classification into {labels} labels", _PIPELINE.format("text-classification"))
        return "score"
    if name.endswith(("ForMaskedLM", "ForPreTraining")) and options.runner == "pooling":
        return "embed"
    for ending, (task, advice) in _LACKING.items():
        if name.endswith(ending):
            raise lacking_task(model, task, advice)
    if "pretrained_cfg" in config:
        raise lacking_task(model, "images", _OWN_MODEL.format("timm.create_model"))
    if name.endswith(_GENERATING) or "AutoModelForCausalLM" in own_classes or not name:
        return "generate"
    if not has_text:
        raise lacking_task(model, f"input other than text ({name})", _AUTO_CLASS.format("AutoModel"))
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as ENCODERS

    is_encoder = config.get("model_type") in ENCODERS and not config.get("is_encoder_decoder")
    return "embed" if is_encoder or name.endswith("EncoderModel") else "generate"


def _architecture(config: Mapping[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])


def _refuse_onnx_alone(model: str, files: Sequence[str]) -> None:
    suffixes = {Path(file).suffix for file in files}
    if ".onnx" in suffixes and suffixes.isdisjoint(_WEIGHTS):
        fix = "name the model that it was exported from, or download an .onnx file and run `despina init` on that"
        raise BackendError(f"{quote(model)} has its weights only in ONNX, which the llm backend does not run; {fix}")


def _require_gguf(options: LlmOptions, folder: Path) -> None:
    """Checks that a model without a config.json has GGUF files. Its BackendError says what the files are instead."""
    files = list_files(options, folder)
    if any(file.lower().endswith(".gguf") for file in files):
        return
    if "model_index.json" in files:
        raise lacking_task(options.model, "diffusion", _OWN_MODEL.format("diffusers.DiffusionPipeline"))
    _refuse_onnx_alone(options.model, files)
    fix = "give a folder that save_pretrained has written"
    if "adapter_config.json" in files:
        fix = "it is an adapter, so merge it into its base model with peft's merge_and_unload, and save that"
    raise BackendError(f"{quote(options.model)} has no config.json; {fix}")
