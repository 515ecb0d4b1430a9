"""Makes a GGUF model's tokenizer: that of transformers, corrected where it would differ from the original's."""

import json
from typing import Any

import transformers

from despina.backend import BackendError
from despina.core.errors import quote
from despina.core.log import logger
from despina.runtime.backends.llm.gguf_model import CONTROL, UNUSED, USER_DEFINED, GgufModel

_FIX = "name the original model in the option `tokenizer`"
# A file only names its kind of byte-level tokenizer, in `tokenizer.ggml.pre`. These are what the names imply.
_LIKE_LLAMA_3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "tekken", "pixtral")
_SPLITTING_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
_LIKE_GPT_2 = (None, "gpt-2", "phi-2", "mpt", "olmo", "jais")
_MATCHED_EXACTLY = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


def load_gguf_tokenizer(model: GgufModel) -> Any:
    """Returns the tokenizer in a model's metadata, with its chat templates."""
    try:
        draft = transformers.PreTrainedTokenizerFast.from_pretrained(model.file.parent, gguf_file=model.file.name)
        state, kind = json.loads(draft.backend_tokenizer.to_str()), model.field("tokenizer.ggml.pre")
        # transformers adds its classes' usual special tokens, even if the model has no such token.
        state["added_tokens"] = [each for each in state["added_tokens"] if each["id"] < len(model.tokens)]
        if model.field("tokenizer.ggml.model") == "gpt2":
            _correct_vocabulary(state, model)
            _correct_splitting(state, model, kind)
        says_bos = model.field("tokenizer.ggml.add_bos_token") is not None
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=type(draft.backend_tokenizer).from_str(json.dumps(state)),
            add_bos_token=draft.add_bos_token or (kind in _LIKE_LLAMA_3 and not says_bos),
            add_eos_token=draft.add_eos_token,
            chat_template=_chat_templates(model),
            **draft.special_tokens_map,
        )
    except Exception as error:  # the tokenizers library raises no narrower class
        raise BackendError(f"transformers cannot read the tokenizer in {model.file}: {error}; {_FIX}") from None


def _correct_vocabulary(state: dict[str, Any], model: GgufModel) -> None:
    """Spells tokens as the file does, for DeepSeek's markers are not ASCII, and leaves out the padding at the end."""
    tokens = [*model.tokens]
    while tokens[-1][1] == UNUSED:
        tokens.pop()
    state["model"]["vocab"] = {text: number for number, (text, _) in enumerate(tokens)}
    state["added_tokens"] = [
        {"id": number, "content": text, "special": kind == CONTROL, **_MATCHED_EXACTLY}
        for number, (text, kind) in enumerate(tokens)
        if kind in (CONTROL, USER_DEFINED)
    ]


def _correct_splitting(state: dict[str, Any], model: GgufModel, kind: str | None) -> None:
    """Splits text into words as the `kind` of tokenizer does, or warns that this is not known."""
    state["model"]["ignore_merges"] = kind in _LIKE_LLAMA_3  # a word that is in the vocabulary stays whole
    if (plain := state["pre_tokenizer"])["type"] != "ByteLevel":  # transformers knows this kind
        return
    if kind in _SPLITTING_DIGITS:
        digits = {"type": "Digits", "individual_digits": True}
        state["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [digits, plain]}
    elif kind not in _LIKE_GPT_2:
        problem = f"{model.file.name} splits text in the unknown way {quote(kind)}, so GPT-2's way is used"
        logger.warning("%s, which may make its answers worse; %s", problem, _FIX)


def _chat_templates(model: GgufModel) -> Any:
    """Returns the chat template, or all of them by name if there are others, such as `tool_use`."""
    default, names = model.field("tokenizer.chat_template"), model.field("tokenizer.chat_templates", ())
    others = {name: model.field(f"tokenizer.chat_template.{name}") for name in names}
    return {"default": default, **others} if default and others else default
