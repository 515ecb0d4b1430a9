"""Merges into a config what a Python model's auto_complete_config hook returned, or a compiled backend set."""

import json
from collections.abc import Mapping
from typing import Any

from despina.core.errors import quote
from despina.repository.config.faults import Report
from despina.repository.config.parse.from_json import from_json
from despina.repository.config.parse.syntax import enum_hint
from despina.schema import ConfigMessage

HOOK = "auto_complete_config in the model's Python file"
BACKEND = "the backend"

# As in Triton, the hook's changes to any other field are dropped.
_REPLACED = ("input", "output")
_SCHEDULERS = ("dynamic_batching", "sequence_batching", "ensemble_scheduling")
_MERGED_FIELDS = ("max_batch_size", "model_transaction_policy", *_REPLACED, *_SCHEDULERS)


def apply_hook_config(config: ConfigMessage, returned: Mapping[str, Any], report: Report, author: str = HOOK) -> None:
    """Copies the hook's batch size, tensors and transaction policy into `config`, and its scheduler if it has none."""
    fields = {name: returned[name] for name in _MERGED_FIELDS if returned.get(name) is not None}
    for name in _REPLACED:
        if isinstance(fields.get(name), list):
            fields[name] = [_with_checked_type(tensor, name, config, report, author) for tensor in fields[name]]
    report.raise_faults()
    try:
        update = from_json(json.dumps(fields))
    except ValueError as reason:
        report.fault((), f"{author} returned a config that is not valid ({reason}); correct it there")
        return
    if "max_batch_size" in fields:
        config.max_batch_size = update.max_batch_size
    for name in _REPLACED:
        if name in fields:
            config.ClearField(name)
            getattr(config, name).extend(getattr(update, name))
    scheduler = update.WhichOneof("scheduling_choice")
    if scheduler and not config.WhichOneof("scheduling_choice"):
        getattr(config, scheduler).CopyFrom(getattr(update, scheduler))
    if update.HasField("model_transaction_policy"):
        config.model_transaction_policy.CopyFrom(update.model_transaction_policy)


def _with_checked_type(tensor: Any, kind: str, config: ConfigMessage, report: Report, author: str) -> Any:
    """Returns the hook's tensor with its data_type in upper case, as Triton takes any case. Reports an unknown one."""
    if not isinstance(tensor, dict) or not isinstance(written := tensor.get("data_type"), str):
        return tensor
    enum = config.DESCRIPTOR.file.enum_types_by_name["DataType"]
    if not written.isascii() or written.upper() not in enum.values_by_name:  # the lookup cannot take a surrogate
        problem = f"{author} gives {kind} {quote(tensor.get('name'))} the data_type {quote(written)}"
        report.fault((), f"{problem}; {enum_hint(written, enum)}")
    return {**tensor, "data_type": written.upper()}
