"""`despina init`: make a repository's entry for a model file, or a Python template."""

import argparse
import functools
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from despina.core import datatypes
from despina.core.errors import ServingError, quote
from despina.core.limits import MAX_RANK
from despina.flags.parsing import folder, integer, tool_parser
from despina.repository.backends.known import LLM
from despina.repository.config.complete.graph import GraphTensor
from despina.repository.config.parse.pbtxt import new_config
from despina.repository.config.parse.syntax import guess_enum_name
from despina.repository.layout import is_ignored_name
from despina.tools import terminal
from despina.tools.check import running
from despina.tools.init import example, sources
from despina.tools.init.scaffold import InitRequest, InitResult, create_model
from despina.tools.init.staging import strip_staging_folder

_DESCRIPTION = """\
Makes REPO/NAME with a copy of the model and a config.pbtxt, and prints a request to try. It overwrites nothing.

MODEL_FILE is one of:
  .onnx                 ONNX, with its external data
  .pt  .pt2             TorchScript, an exported program or an AOTInductor package
  .xml                  OpenVINO, with its .bin
  saved_model.pb        a TensorFlow SavedModel, or else its folder
  .pb  .graphdef        a TensorFlow GraphDef
  .json  .ubj  .model   XGBoost
  .txt                  LightGBM
  .tl                   a Treelite checkpoint
  .plan  .engine        TensorRT
  .py                   a model.py, with the files that it imports
  hf:ORGANISATION/NAME  a Hugging Face language model, or else its folder
  python                a model.py to start from"""
_EPILOG = """\
examples:
  despina init resnet50.onnx models
  despina init traced.pt models --input x:FP32:-1,3,224,224 --output scores:FP32:-1,1000
  despina init python models --name shout --input TEXT:BYTES:-1,1 --output LOUD:BYTES:-1,1
  despina init hf:HuggingFaceTB/SmolLM2-135M-Instruct models

SHAPE is the whole shape, with -1 for a size that varies. Where all first dimensions vary, the model batches."""
_TENSOR = re.compile(r"(.+):(\w+):\[?([^:\[\]]*)\]?")  # a name may have colons of its own
_MAX_ELEMENTS = 2**28


def main(arguments: Sequence[str]) -> int:
    parser = _make_parser()
    flags = parser.parse_args(arguments)
    for kind in ("input", "output"):
        if len({tensor.name for tensor in getattr(flags, kind)}) < len(getattr(flags, kind)):
            parser.error(f"two of --{kind} have one name; give each its own")
    try:
        source = sources.identify(flags.model_file)
        if source.backend == LLM and (flags.input or flags.output or flags.max_batch_size is not None):
            parser.error("a Hugging Face model has its own tensors and batches; leave out all flags but --name")
        target = flags.repository / (flags.name or source.name)
        request = InitRequest(source, target, flags.input, flags.output, flags.max_batch_size)
        made = running.run(functools.partial(create_model, request), timeout=0)
    except ServingError as error:
        return terminal.fail(error.message, as_json=flags.json)
    except OSError as error:
        place = strip_staging_folder(str(error.filename or flags.repository))
        fix = "check the path, its permissions and the free space"
        return terminal.fail(f"{place}: {error.strerror}; {fix}", as_json=flags.json)
    (_print_json if flags.json else _print_summary)(target, made)
    return 0


def _print_summary(target: Path, made: InitResult) -> None:
    for warning in made.warnings:
        print(f"despina: warning: {terminal.printable(warning)}", file=sys.stderr)
    lines = [f"Made {target}, for the {made.config.backend} backend:", *(f"  {file}" for file in made.files)]
    lines += ["No request has been tried on it."] * (not made.was_tried)
    lines += ["", "Serve it:", f"  {example.serve_command(target.parent)}"]
    lines += ["", "Then, in another terminal:", f"  {made.example.curl_command(target)}"]
    print(terminal.printable("\n".join(lines)))


def _print_json(target: Path, made: InitResult) -> None:
    terminal.print_json(
        {
            "version": 1,
            "name": target.name,
            "path": str(target),
            "backend": made.config.backend,
            "files": [str(file) for file in made.files],
            "serve": example.serve_command(target.parent),
            "request": made.example.curl_command(target),
            "tried": made.was_tried,
            "warnings": made.warnings,
        }
    )


def _make_parser() -> argparse.ArgumentParser:
    parser = tool_parser("init", "MODEL_FILE REPO [flags]", _DESCRIPTION, _EPILOG)
    add = parser.add_argument
    add("model_file", type=_parse_model_file, metavar="MODEL_FILE", help="the model; see above")
    add("repository", type=_parse_repository, metavar="REPO", help="a folder of models; it is made if it is not there")
    add("--name", type=_parse_model_name, help="the model's name (default: that of the file, or of its folder)")
    for kind in ("input", "output"):
        text = f"an {kind}, in place of those that the file records; repeatable. TorchScript records none"
        add(f"--{kind}", type=_parse_tensor, action="append", default=[], metavar="NAME:TYPE:SHAPE", help=text)
    text = "the most rows in a batch, or 0 for no batching (default: 8, and 1024 for a forest)"
    add("--max-batch-size", type=integer(0), metavar="N", help=text)
    add("--json", action="store_true", help="print the result as JSON")
    return parser


def _parse_model_file(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("expected a file, got nothing")
    return text


def _parse_repository(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError("expected a folder on this machine; make the model there, and then upload it")
    return folder(text)


def _parse_model_name(text: str) -> str:
    if not text or "/" in text or is_ignored_name(text) or not text.isprintable():
        raise argparse.ArgumentTypeError(f"expected a folder's name, with no / and no leading dot, got {quote(text)}")
    return text


def _parse_tensor(text: str) -> GraphTensor:
    """Parses --input or --output NAME:TYPE:SHAPE."""
    if not ((match := _TENSOR.fullmatch(text)) and text.isprintable()):
        raise argparse.ArgumentTypeError(f"expected NAME:TYPE:SHAPE, such as x:FP32:-1,3,224,224, got {quote(text)}")
    name, written, dims = match.groups()
    meant = guess_enum_name(written, new_config().DESCRIPTOR.file.enum_types_by_name["DataType"])
    if meant not in datatypes.BY_CONFIG_NAME:
        raise argparse.ArgumentTypeError(f"{quote(written)} is no type; choose from {', '.join(datatypes.BY_NAME)}")
    sizes = [size.strip() for size in dims.split(",")]
    if len(sizes) > MAX_RANK or not all(re.fullmatch(r"-1|[1-9][0-9]{0,8}", size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{quote(dims)} is no shape; write sizes with commas, and -1 where one varies")
    if abs(math.prod(shape := [int(size) for size in sizes])) > _MAX_ELEMENTS:
        raise argparse.ArgumentTypeError(f"the shape {shape} is too large for a request; check its sizes")
    return GraphTensor(name, datatypes.BY_CONFIG_NAME[meant].name, shape, optional=False)
