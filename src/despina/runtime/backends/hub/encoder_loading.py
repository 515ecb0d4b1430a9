"""Loads an embedder or a cross-encoder with sentence-transformers, and applies the options of its model.yaml."""

from pathlib import Path
from typing import Any

import transformers

from despina.backend import BackendError
from despina.core.errors import quote
from despina.runtime.backends import import_framework
from despina.runtime.backends.hub.detection import lacking_task
from despina.runtime.backends.hub.instance import Instance
from despina.runtime.backends.llm.hf_overrides import apply_hf_overrides
from despina.runtime.backends.llm.hub import locate_with_modules, read_json
from despina.runtime.backends.llm.options import LlmOptions

MATRYOSHKA_KEYS = ("is_matryoshka", "matryoshka_dimensions")  # vLLM's, in config.json or hf_overrides

_NO_LIMIT = 10**9  # what tokenizers say instead of nothing


def locate_encoder(instance: Instance) -> Path:
    """Checks the options, and returns the model's folder, after a download if it needs one."""
    options = instance.options
    import_framework("sentence_transformers", extra="llm")
    instance.check_options(("trust_remote_code", "max_model_len", "max_num_seqs", "max_num_batched_tokens"))
    source = locate_with_modules(options, instance.folder)
    for module in read_json(source / "modules.json", list):
        kind = str(module.get("type") if isinstance(module, dict) else module)
        if not (kind.startswith("sentence_transformers.") or options.trust_remote_code):
            problem = f"{quote(options.model)} has the module {quote(kind)}, which is not part of sentence-transformers"
            raise BackendError(f"{problem}; to run its code, write `trust_remote_code: true` in a model.yaml")
    return source


def load_encoder(class_name: str, instance: Instance, source: Path) -> Any:
    """Returns the model in `source` as sentence-transformers' SentenceTransformer or CrossEncoder."""
    options = instance.options
    transformers.logging.disable_progress_bar()
    try:
        model = getattr(import_framework("sentence_transformers", extra="llm"), class_name)(
            str(source),
            device=str(instance.device),
            trust_remote_code=options.trust_remote_code,
            local_files_only=not options.trust_remote_code,  # its code may be in another repository
            model_kwargs={"dtype": instance.dtype},
            config_kwargs=_overridden_config(options, source),
        ).eval()
    except (OSError, ValueError, ImportError, KeyError, TypeError) as error:
        raise BackendError(f"sentence-transformers cannot load {quote(options.model)}: {error}") from None
    # Such a model would open a text that looks like the path or the URL of a picture.
    if others := [kind for kind in model.modalities if isinstance(kind, str) and kind not in ("text", "message")]:
        advice = f"serve it from a model.py that calls sentence_transformers.{class_name}"
        raise lacking_task(options.model, f"more than text ({', '.join(others)})", advice)
    tokenizer = getattr(model, "tokenizer", None)
    if isinstance(tokenizer, transformers.PreTrainedTokenizerBase) and len(tokenizer) <= len(tokenizer.all_special_ids):
        # transformers makes one without a vocabulary, to which every word is unknown.
        raise BackendError(f"{source} has no tokenizer; save it there too")
    return model


def settle_max_length(model: Any, asked: int | None) -> int | None:
    """Sets and returns the tokens that a text is truncated to: `asked`, or else the model's own. None is no limit."""
    if (backbone := model.transformers_model) is None:
        return None
    positions = max(getattr(backbone.config, "max_position_embeddings", None) or 0, 0) or _NO_LIMIT
    table = getattr(getattr(backbone.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa counts from there
    if asked and asked > positions:
        raise BackendError(f"max_model_len is {asked}, but the model has {positions} positions; lower it")
    length: int = asked or min(model.max_seq_length or _NO_LIMIT, positions)
    if length == _NO_LIMIT:
        raise BackendError("the model's files give no limit to a text's length; set max_model_len in a model.yaml")
    if length != model.max_seq_length:
        model.max_seq_length = length
    return length


def _overridden_config(options: LlmOptions, source: Path) -> dict[str, Any]:
    """Returns the values of the model's config that hf_overrides changes."""
    overrides = {key: value for key, value in (options.hf_overrides or {}).items() if key not in MATRYOSHKA_KEYS}
    if not overrides:
        return {}
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=options.trust_remote_code)
    before, after = config.to_dict(), apply_hf_overrides(config, source, overrides).to_dict()
    return {key: value for key, value in after.items() if value != before.get(key) and not key.startswith("_")}
