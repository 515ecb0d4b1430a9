"""The forms in which a Hugging Face model is named."""

import re
from pathlib import Path

_WITH_QUANTIZATION = re.compile(r"[\w-][\w.-]*/[\w.-]+:[\w.-]+")  # ORGANISATION/NAME:Q8_0


def is_gguf_name(model: str) -> bool:
    """Returns whether the name alone says that a model is in GGUF: a file's, or a Hub name with a quantization."""
    return model.lower().endswith(".gguf") or bool(_WITH_QUANTIZATION.fullmatch(model))


def served_name(model: str) -> str:
    """Returns the name that a model is served under by default: its last part, without `.gguf` or `:QUANTIZATION`."""
    name = Path(model).name
    return re.sub(r"(?i)(-[0-9]{5}-of-[0-9]{5})?\.gguf$|:[^:]*$", "", name) if is_gguf_name(model) else name
