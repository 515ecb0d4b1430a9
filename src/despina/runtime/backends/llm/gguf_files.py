"""Finds the files of a GGUF model, on this machine or on the Hugging Face Hub."""

import dataclasses
import re
from pathlib import Path

from huggingface_hub import errors, try_to_load_from_cache

from despina.backend import BackendError
from despina.core.errors import listing, quote
from despina.core.model_names import is_gguf_name
from despina.runtime.backends.llm.hub import list_files, locate_file
from despina.runtime.backends.llm.options import LlmOptions, local_folder, local_model

_PART = re.compile(r"-[0-9]{5}-of-([0-9]{5})(?=\.gguf$)", re.IGNORECASE)
_OTHER_WEIGHTS = [f"{name}{end}" for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]


def locate_gguf(options: LlmOptions, folder: Path) -> list[Path]:
    """Returns a GGUF model's files, in order, or none if the model is in another format.

    `model` is a file, a folder, or on the Hub ORGANISATION/NAME, ORGANISATION/NAME:Q8_0 or ORGANISATION/NAME/FILE.
    """
    name, tag = options.model, ""
    if name.lower().endswith(".gguf"):
        if found := local_model(name, folder):
            return [found.with_name(each) for each in _all_parts(found.name)]
        organisation, repository, file = name.split("/", 2)
        options = dataclasses.replace(options, model=f"{organisation}/{repository}")
        return [locate_file(options, folder, each) for each in _all_parts(file)]
    if is_gguf_name(name):
        repository, _, tag = name.rpartition(":")
        options = dataclasses.replace(options, model=repository)
    elif not _is_gguf_repository(options, folder):
        return []
    return [locate_file(options, folder, each) for each in _all_parts(_choose(options, folder, tag))]


def _is_gguf_repository(options: LlmOptions, folder: Path) -> bool:
    if options.quantization == "gguf":
        return True
    try:
        if not local_folder(options.model, folder) and _has_cached_other_weights(options):
            return False  # asking a Hub that does not answer would hold up the load
        suffixes = {Path(file).suffix.lower() for file in _list_files(options, folder)}
    except (BackendError, errors.HFValidationError):  # loading it as any other model tells why
        return False
    return ".gguf" in suffixes and not suffixes & {".safetensors", ".bin"}


def _has_cached_other_weights(options: LlmOptions) -> bool:
    name, cache, revision = options.model, options.download_dir, options.revision
    return any(isinstance(try_to_load_from_cache(name, file, cache, revision), str) for file in _OTHER_WEIGHTS)


def _list_files(options: LlmOptions, folder: Path) -> list[str]:
    try:
        return list_files(options, folder)
    except BackendError:
        raise
    except Exception as error:  # of the Hub's HTTP library, which differs between its releases
        fix = "check the network, or give the path of a file"
        raise BackendError(f"cannot list the files of {quote(options.model)}: {error}; {fix}") from None


def _choose(options: LlmOptions, folder: Path, tag: str) -> str:
    """Returns the one model of a repository whose name ends in `tag`. It never guesses among several."""
    files = (file for file in _list_files(options, folder) if file.lower().endswith(".gguf"))
    # mmproj is the image encoder that goes with a model, and macOS leaves ._NAME beside a file.
    models = sorted({_all_parts(file)[0] for file in files if not re.search(r"(^|/)\.|mmproj", file)})
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}\.gguf$", re.IGNORECASE)
    chosen = [file for file in models if not tag or ending.search(_PART.sub("", file))]
    if len(chosen) == 1:
        return chosen[0]
    problem = f"{quote(options.model)} has {len(chosen) or 'no'} GGUF models{f' for {quote(tag)}' * bool(tag)}"
    example = f"; name one of {listing(models)}, as in {options.model}/{(chosen or models)[0]}" if models else ""
    raise BackendError(problem + example)


def _all_parts(name: str) -> list[str]:
    """Returns the names of all files of a split model, given any of them; or just `name`."""
    if not (match := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{number + 1:05}-of-{match[1]}", name) for number in range(max(int(match[1]), 1))]
