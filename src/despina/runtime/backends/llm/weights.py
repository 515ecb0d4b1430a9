"""Loads a model's weights into the quickest runner that suits them: OpenVINO's if they are quantized, or PyTorch's."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from despina.backend import BackendError
from despina.core.errors import quote
from despina.core.log import logger
from despina.runtime.backends import import_framework
from despina.runtime.backends.llm.batched import batched_runner
from despina.runtime.backends.llm.cpu_weights import prepack_weights
from despina.runtime.backends.llm.fused import fused_runner
from despina.runtime.backends.llm.gguf_fallback import restore_position_scaling, unreadable
from despina.runtime.backends.llm.gguf_model import GgufModel
from despina.runtime.backends.llm.hf_overrides import apply_hf_overrides
from despina.runtime.backends.llm.options import LlmOptions
from despina.runtime.backends.llm.runner import LogitsCheck, SeparateRunner, StepRunner, UnsupportedOptimization
from despina.runtime.backends.llm.scheduler import StepLimits
from despina.runtime.backends.openvino.backend import import_openvino


@dataclass(frozen=True)
class LoadedWeights:
    """A runner, and what loading has found out about its model."""

    runner: StepRunner
    description: str  # for the log
    generation: Any  # the model's own GenerationConfig
    vocabulary: int
    positions: int | None
    token_bytes: int  # in the cache
    is_encoder_decoder: bool = False
    is_recurrent: bool = False
    start: Callable[[StepLimits], None] = lambda limits: None  # to be called before the runner's first step


@contextlib.contextmanager
def explaining_load_errors(options: LlmOptions) -> Iterator[None]:
    """Turns what transformers raises for files that it cannot load into a BackendError."""
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).partition("\nModel type should be")[0]  # a list of hundreds of types follows
        raise BackendError(f"transformers cannot load {quote(options.model)} to generate text: {reason}") from None


def load_checkpoint(options: LlmOptions, source: Path, device: torch.device) -> LoadedWeights:
    """Loads a folder that `save_pretrained` has written, and quantizes it if the options say so."""
    if not (source / "config.json").is_file():
        raise BackendError(f"{source} has no config.json; give a folder that save_pretrained has written")
    if not options.quantization:
        return _on_pytorch(_load_model(options, source, options.dtype_on(device.type)).to(device))
    if device.type != "cpu":
        fix = "leave it out, or write `instance_group { kind: KIND_CPU }` in the model's config.pbtxt"
        raise BackendError(f"`quantization: int8` is for a CPU, but this instance is on a GPU; {fix}")
    _import_quantized_engine()
    from despina.runtime.backends.llm.openvino.checkpoint import quantize_checkpoint

    model = _load_model(options, source, "auto")
    return _on_openvino(quantize_checkpoint(model), options, "8 bits", model.generation_config, _positions(model))


def load_gguf(options: LlmOptions, model: GgufModel, device: torch.device) -> LoadedWeights:
    """Loads a GGUF model on OpenVINO, or if that cannot run it, has transformers turn its weights into floats."""
    if options.quantization == "int8" or options.hf_overrides:
        option = "hf_overrides" if options.hf_overrides else "quantization"
        raise BackendError(f"a GGUF model is served as its file says; leave out `{option}`")
    try:
        if device.type != "cpu":
            raise UnsupportedOptimization("this instance is on a GPU")
        _import_quantized_engine()
        from despina.runtime.backends.llm.openvino.gguf_reader import read_gguf_decoder

        return _on_openvino(read_gguf_decoder(model), options, "GGUF", model.generation_config(), model.context)
    except UnsupportedOptimization as why:
        if model.architecture == "llama" and model.setting("expert_count"):  # Mixtral, which it would take for Llama
            raise unreadable(model, "the experts") from None
        if model.is_split:
            fix = "join its files with `llama-gguf-split --merge`"
            raise BackendError(f"{why}, so transformers has to load this model, which takes one file; {fix}") from None
        logger.warning("%s runs on PyTorch, at the size and speed of unquantized weights: %s", model.file.name, why)
    import_framework("accelerate", extra="quantized")
    loaded = _load_model(options, model.file.parent, options.dtype_on(device.type), model)
    restore_position_scaling(loaded, model)
    loaded.generation_config.eos_token_id = model.generation_config().eos_token_id
    return _on_pytorch(loaded.to(device))


def _positions(model: Any) -> int | None:
    """Returns how many positions a model has, if its config says."""
    config = model.config.get_text_config()
    positions: int | None = getattr(config, "max_seq_len", None)  # MPT's name
    with contextlib.suppress(AttributeError, NotImplementedError):
        positions = config.max_position_embeddings
    return positions


def _load_model(options: LlmOptions, source: Path, dtype: str, gguf: GgufModel | None = None) -> Any:
    arguments = {"trust_remote_code": options.trust_remote_code, **({"gguf_file": gguf.file.name} if gguf else {})}
    with explaining_load_errors(options):
        config = transformers.AutoConfig.from_pretrained(source, **arguments)
        if options.hf_overrides:
            config = apply_hf_overrides(config, source, options.hf_overrides)
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        model, report = kind.from_pretrained(source, config=config, dtype=dtype, output_loading_info=True, **arguments)
    if gguf and report["missing_keys"]:  # they would be random
        raise unreadable(gguf, f"the weights {quote(min(report['missing_keys']))}")
    return model.eval()


def _on_pytorch(model: Any) -> LoadedWeights:
    is_cpu_fp32 = model.device.type == "cpu" and model.dtype == torch.float32
    description = f"{str(model.dtype).removeprefix('torch.')} on {model.device}"
    with torch.inference_mode():
        plain = SeparateRunner(model)
        logits_check = LogitsCheck(plain, model.dtype)
        runner = (is_cpu_fp32 and fused_runner(model, logits_check)) or batched_runner(model, plain, logits_check)
        if is_cpu_fp32:
            prepack_weights(model, runner, logits_check)
    vocabulary = model.get_input_embeddings().num_embeddings
    return LoadedWeights(
        *(runner, description, model.generation_config, vocabulary, _positions(model)),
        token_bytes=plain.token_bytes,
        is_encoder_decoder=model.config.is_encoder_decoder,
        is_recurrent=plain.is_recurrent,
    )


def _import_quantized_engine() -> None:
    import_framework("gguf", extra="quantized")
    import_openvino(extra="quantized")


def _on_openvino(decoder: Any, options: LlmOptions, form: str, generation: Any, positions: int | None) -> LoadedWeights:
    from despina.runtime.backends.llm.openvino.runner import OpenVinoRunner

    if options.dtype not in ("auto", "float32"):
        logger.warning("the option 'dtype' has no effect: a quantized model computes in float32")
    runner = OpenVinoRunner(decoder, torch.get_num_threads())
    description = f"{form} on OpenVINO"
    return LoadedWeights(
        runner, description, generation, runner.vocabulary, positions, runner.token_bytes, start=runner.start
    )
