"""The advice rule for requests that wait because their shapes keep them from sharing a batch."""

import ast
from collections.abc import Iterator, Mapping

from despina.core.padding import Padding, PaddingError
from despina.core.parameters import PAD_INPUTS, PAD_TO, TRIM_OUTPUTS
from despina.core.tensors import Shape
from despina.engine.explain.case import MOST, Advice, AdviceCase, Needs, parameter_pbtxt, pbtxt_string, power_of_two
from despina.repository.config.proposals import can_have, padding_parameters
from despina.scheduling.dynamic_batching.close_reasons import SHAPES

Varied = Mapping[str, list[Shape]]  # by input: the shapes that kept requests apart
Remedy = tuple[str, list[str], Needs]  # sentences, config lines, and what else the change takes

_WARNINGS = {"review": ", which may change the answers", "clients": ", which changes what its clients send"}


def advise_common_shapes(case: AdviceCase) -> Iterator[Advice]:
    """Advises padding where differing shapes keep requests apart, or what else this model can have in its place."""
    window = case.window
    share = window.closed_by.get(SHAPES, 0)
    if share < MOST or case.batching is None or not (case.backlog or case.queue_delay):
        return
    seen = [dict(ast.literal_eval(str(key))) for key in case.shapes]
    shapes = {each.name: sorted({key[each.name] for key in seen if each.name in key}) for each in case.config.input}
    varied = {name: found for name, found in shapes.items() if len(found) > 1}
    padding = Padding.from_config(case.config)
    unpadded = {name: found for name, found in varied.items() if not (padding and name in padding.inputs)}
    why = f"{share:.0%} of the batches left requests waiting that could not join them, "
    why += f"and held {window.requests_per_batch:.1f} requests on average. "
    for name, found in unpadded.items():
        why += f"The input {name} came as {' and '.join(str(list(shape)) for shape in found[:3])}. "
    if unpadded:
        words, lines, needs = _pad_inputs(case, unpadded) or _do_without_padding(case, unpadded)
    elif varied and padding and padding.lengths:
        sizes = [*padding.lengths, 2 * padding.lengths[-1], 4 * padding.lengths[-1]]
        words = f"Requests longer than {padding.lengths[-1]} run apart from the others. Add sizes that the model takes."
        lines, needs = [parameter_pbtxt(PAD_TO, ",".join(map(str, sizes)))], "config"
    else:
        words = "They differ in which optional inputs they have: have every client send the same ones."
        lines, needs = [], "clients"
    config = [(case.name, "\n".join(lines))] if lines else []
    title = "Let requests of different shapes share a batch" + _WARNINGS.get(needs, "")
    at_stake = window.queue * (1 if (fixed := case.fixed_share) is None else fixed)
    yield Advice("shapes", title, why + words, at_stake, config, needs=needs, likelihood=case.batching_likelihood)


def _pad_inputs(case: AdviceCase, varied: Varied) -> Remedy | None:
    """Returns the advice to add these inputs to pad_inputs, or None if the model cannot have that."""
    strings = {each.name for each in case.config.input if each.data_type == "TYPE_STRING"}
    entries = [f"{name}:{'' if name in strings else 0}" for name in varied]
    value = ",".join(filter(None, [case.config.parameters.get(PAD_INPUTS, "").strip(" ,"), *entries]))
    if not can_have(case.config, PAD_INPUTS, value):
        return None
    try:
        parameters = padding_parameters(case.config, value, case.graph)
    except PaddingError:  # as for a name with a comma
        return None
    words = "The server can pad them. Give each a value that the model ignores, as with a mask, or its answers change."
    if TRIM_OUTPUTS in parameters:
        words += f" {TRIM_OUTPUTS} has to name just the outputs that are as long as a padded input."
    if case.is_python and not Padding.from_config(case.config):
        words += " If `execute` can take mixed shapes, `allow_ragged_batch: true` on those inputs needs no padding."
    return words, [parameter_pbtxt(key, text) for key, text in parameters.items()], "review"


def _do_without_padding(case: AdviceCase, varied: Varied) -> Remedy:
    if case.is_python and not Padding.from_config(case.config):
        lines = [f"input {{ name: {pbtxt_string(name)} allow_ragged_batch: true }}" for name in varied]
        return (
            "A ragged input may have any shape in a batch, and `execute` then has to take mixed shapes.",
            lines,
            "code",
        )
    padded = {name: [power_of_two(max(sizes)) for sizes in zip(*found, strict=True)] for name, found in varied.items()}
    lines = [f"input {{ name: {pbtxt_string(name)} dims: {dims} }}" for name, dims in padded.items()]
    words = "Have clients pad to one size that holds their longest, or to a few sizes. These lines refuse other shapes."
    return words, lines, "clients"
