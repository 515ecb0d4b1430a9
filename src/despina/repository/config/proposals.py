"""Parameters for `explain` and `analyze` to propose, such that the config still loads with them."""

from collections.abc import Mapping

from despina.core.config import ModelConfig
from despina.core.padding import Padding, PaddingError, plan_trimming, variable_axes
from despina.core.parameters import PAD_INPUTS, TRIM_OUTPUTS
from despina.repository.config.checks.scheduling_parameters import find_obstacles
from despina.repository.config.complete.graph import Graph


def can_have(config: ModelConfig, key: str, value: str = "true") -> bool:
    """Returns whether this kind of model may have one of the parameters that split, pad, branch or overlap."""
    return not any(find_obstacles(_with_parameters(config, {key: value})))


def padding_parameters(config: ModelConfig, pad_inputs: str, graph: Graph) -> dict[str, str]:
    """Returns `pad_inputs`, with a `trim_outputs` if the graph leaves a doubt. Raises PaddingError.

    An output whose size varies for no known reason is taken to follow the first padded input that it can follow.
    """
    parameters = {PAD_INPUTS: pad_inputs}
    config = _with_parameters(config, parameters)
    if (padding := Padding.from_config(config)) is None or not padding.inputs:
        raise PaddingError(PAD_INPUTS, f'{PAD_INPUTS} names no input; write NAME:VALUE, as in "input_ids:0"')
    inputs, outputs = (
        {name: each.size_names for name, each in graph.get(kind, {}).items()} for kind in ("input", "output")
    )
    doubtful = []
    for output in () if TRIM_OUTPUTS in config.parameters else config.output:
        try:
            plan = plan_trimming(config._replace(output=(output,)), padding, inputs, outputs)
        except PaddingError:
            doubtful.append(output)
        else:
            doubtful += [output for trimming in plan.values() if trimming.doubtful]
    entries = []
    for output in doubtful:
        fitting = (1, len(variable_axes(output, config)))
        if source := next((name for name, each in padding.inputs.items() if len(each.axes) in fitting), None):
            entries.append(output.name if source == next(iter(padding.inputs)) else f"{output.name}:{source}")
    return parameters | ({TRIM_OUTPUTS: ",".join(entries)} if doubtful else {})


def padded_batch_sizes(config: ModelConfig, max_batch_size: int) -> str:
    """Returns the config's `pad_batch_to` for another max_batch_size, at which it has to end. Empty if it has none."""
    padding = Padding.from_config(config)
    if not (padding and padding.batch_sizes):
        return ""
    return ",".join(map(str, [*(size for size in padding.batch_sizes if size < max_batch_size), max_batch_size]))


def _with_parameters(config: ModelConfig, parameters: Mapping[str, str]) -> ModelConfig:
    return config._replace(parameters={**config.parameters, **parameters})
