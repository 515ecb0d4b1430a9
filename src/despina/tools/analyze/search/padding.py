"""Which models' padding may be searched, and the parameters that each value of that knob stands for."""

from collections.abc import Mapping, Sequence

from despina.core.config import ModelConfig
from despina.core.errors import listing, quote
from despina.core.padding import PaddingError, variable_axes
from despina.core.parameters import PAD_INPUTS, PAD_TO, TRIM_OUTPUTS
from despina.repository.config.proposals import can_have, padding_parameters
from despina.tools.analyze.records import AnalysisError

# The knob's values, from the least padding to the most. results.json stores these numbers.
OFF, TO_LONGEST, TO_HALF_STEPS, TO_POWERS, AS_WRITTEN = range(5)
PADDING_NAMES = ("off", "to the longest", "to 8, 12, 16, 24, ...", "to 8, 16, 32, ...", "to its own pad_to")

_POWERS = [2**power for power in range(3, 13)]
_PAD_TO = {TO_HALF_STEPS: sorted([*_POWERS, *(3 * size // 2 for size in _POWERS[:-1])]), TO_POWERS: _POWERS}
# A Hugging Face transformer takes no notice of the positions where its mask is 0.
_MASK = "attention_mask"
_MASKED_INPUTS = {_MASK, "input_ids", "token_type_ids"}


def padding_of(config: ModelConfig) -> int:
    """Returns the knob's value for a config as it is."""
    if not config.parameters.get(PAD_INPUTS, "").strip():
        return OFF
    return AS_WRITTEN if config.parameters.get(PAD_TO, "").strip() else TO_LONGEST


def varying_inputs(config: ModelConfig) -> list[str]:
    return [tensor.name for tensor in config.input if variable_axes(tensor, config)]


def may_be_padded(config: ModelConfig) -> bool:
    """Returns whether a model has pad_inputs, or could have it and gain from it."""
    has_use = config.max_batch_size and varying_inputs(config)
    return bool(padding_of(config) != OFF or (has_use and can_have(config, PAD_INPUTS)))


def pad_values(configs: Mapping[str, ModelConfig], flags: Sequence[str]) -> dict[str, str]:
    """Returns pad_inputs for each model that has it, or for which it is given or known. Raises AnalysisError."""
    values = {}
    for name, config in configs.items():
        varying = varying_inputs(config)
        if padding_of(config) != OFF:
            values[name] = config.parameters[PAD_INPUTS]
        elif may_be_padded(config) and _MASK in varying and _MASKED_INPUTS.issuperset(varying):
            values[name] = ",".join(f"{each}:0" for each in varying)
    for flag in flags:
        owner, mark, rest = flag.partition("=")
        names, text = ([owner], rest) if mark and owner in configs else (list(configs), flag)
        faults = {name: _fault(configs[name], text) for name in names}
        if all(faults.values()):
            reasons = "".join(f"\n  {name}: {fault}" for name, fault in faults.items())
            raise AnalysisError(f"--pad-inputs {quote(flag)} does not suit {listing(names)}:{reasons}", 2)
        values |= {name: text for name, fault in faults.items() if not fault}
    return values


def parameters_for(config: ModelConfig, pad_inputs: str, value: int) -> dict[str, str | None]:
    """Returns the parameters to set for a value of the knob other than the config's own. None is to be removed."""
    if value == OFF:
        return dict.fromkeys((PAD_INPUTS, TRIM_OUTPUTS, PAD_TO))
    added = padding_parameters(config, pad_inputs, {}) if padding_of(config) == OFF else {}
    return {**added, PAD_TO: ",".join(map(str, _PAD_TO.get(value, ()))) or None}


def _fault(config: ModelConfig, pad_inputs: str) -> str:
    """Says why a model cannot be given this pad_inputs. Empty if it can."""
    if padding_of(config) != OFF:
        return f"its config has {PAD_INPUTS} already; change the values there"
    if not may_be_padded(config):
        return (
            "padding needs a batch dimension and a size that varies, and no steps, sequences, streams or ragged inputs"
        )
    try:
        padding_parameters(config, pad_inputs, {})
    except PaddingError as error:
        return str(error)
    return ""
