"""Writes tuned values into a user's config. All else stays as it was written, comments and layout too."""

import copy
from collections.abc import Iterator, Mapping

from google.protobuf import text_format

from despina.core.config import ModelConfig
from despina.core.parameters import PAD_BATCH_TO
from despina.repository.backends.known import THREAD_PARAMETERS
from despina.repository.config.parse.outline import Token, tokenize
from despina.repository.config.proposals import padded_batch_sizes
from despina.schema import ConfigMessage
from despina.tools.analyze.search import padding
from despina.tools.analyze.search.space import BATCH, DELAY, INSTANCES, PADDING, THREADS

_TUNED_FIELDS = ("max_batch_size", "dynamic_batching", "instance_group", "parameters")


def tune_config(
    written: ConfigMessage,
    served: ModelConfig,
    values: Mapping[str, int],
    changed: Mapping[str, int],
    least_rows: int,
    pad_inputs: str,
) -> ConfigMessage:
    """Returns a copy of the config `written`, which the server completed to `served`, with the knobs set.

    `values` has every knob of the model, and `changed` those that are not at their default. Callers may send up to
    `least_rows`, so max_batch_size goes no lower. `pad_inputs` is for a model that is to get that parameter.
    """
    message = copy.deepcopy(written)
    if BATCH in changed:
        _set_batch(message, served, changed[BATCH], least_rows)
    if DELAY in changed:
        message.dynamic_batching.max_queue_delay_microseconds = changed[DELAY]
    if PADDING in changed:
        for key, text in padding.parameters_for(served, pad_inputs, changed[PADDING]).items():
            if text is None:
                message.parameters.pop(key, None)
            else:
                message.parameters[key].string_value = text
    if INSTANCES in changed:
        for group in message.instance_group or [message.instance_group.add()]:
            group.count = group.count if group.passive else changed[INSTANCES]
    # The default number of threads follows the instances, so it has to be spelt out to stay what it was.
    if THREADS in values and changed.keys() & {THREADS, INSTANCES}:
        keys = THREAD_PARAMETERS[served.backend]
        key = next((key for key in keys if key in message.parameters), keys[0])
        message.parameters[key].string_value = str(values[THREADS])
    return message


def rewrite_text(text: str, before: ConfigMessage, after: ConfigMessage) -> str:
    """Returns `text`, which parses as `before`, changed as little as it takes to parse as `after`."""
    for field in _TUNED_FIELDS:
        old, new = _format_field(before, field), _format_field(after, field)
        if old == new:
            continue
        places = _statements_of(text, field)
        if not places or (field == "parameters" and set(old) <= set(new)):
            added = "".join(f"{each}\n" for each in new if each not in old)
            text += added if text.endswith("\n") or not text else f"\n{added}"
            continue
        comments = [comment for each in places for comment in _comments_in(text[each])]
        for each in reversed(places[1:]):
            text = text[: each.start] + text[each.stop :].removeprefix("\n" * text[: each.start].endswith("\n"))
        text = text[: places[0].start] + "\n".join([*comments, *new]) + text[places[0].stop :]
    return text


def _set_batch(message: ConfigMessage, served: ModelConfig, size: int, least_rows: int) -> None:
    """Makes the dynamic batcher aim for `size` rows, by max_batch_size or else by a preferred size."""
    most = served.max_batch_size
    if served.dynamic_batching or size > most:  # to turn batching on is no reason to refuse larger requests
        most = max(size, least_rows, *(sample.batch_size for sample in message.model_warmup))
        message.max_batch_size = most
        if sizes := padded_batch_sizes(served, most):
            message.parameters[PAD_BATCH_TO].string_value = sizes
    message.dynamic_batching.SetInParent()
    preferred = message.dynamic_batching.preferred_batch_size
    kept = [each for each in preferred if each < size]
    preferred[:] = [*kept, size] if kept or size < most else []


def _format_field(message: ConfigMessage, field: str) -> list[str]:
    """Returns a field in text format, with one statement for each item. Empty if it is not set."""
    value = getattr(message, field)
    if field == "parameters":
        items = [type(message)(parameters={key: value[key]}) for key in sorted(value)]
    elif message.DESCRIPTOR.fields_by_name[field].is_repeated:
        items = [type(message)(**{field: [item]}) for item in value]
    else:
        is_set = value if field == "max_batch_size" else message.HasField(field)
        items = [type(message)(**{field: value})] if is_set else []
    options = {"as_one_line": True, "use_short_repeated_primitives": True, "as_utf8": True}
    return [text_format.MessageToString(item, **options) for item in items]  # type: ignore[arg-type]


def _tokens_with_offsets(text: str) -> Iterator[tuple[Token, int]]:
    """Yields each token with its offset. A comment ends its line, so the search for a token never meets one."""
    starts = [0, *(offset + 1 for offset, character in enumerate(text) if character == "\n")]
    offset = 0
    for token in tokenize(text):
        offset = text.index(token.text, max(offset, starts[token.line - 1]))
        yield token, offset
        offset += len(token.text)


def _statements_of(text: str, field: str) -> list[slice]:
    """Returns where each top-level statement that sets `field` lies in the text."""
    statements: list[tuple[str, int, int]] = []  # a field's name, and the start and end of its text
    depth, wants_value = 0, False
    for token, offset in _tokens_with_offsets(text):
        end = offset + len(token.text)
        if depth == 0 and token.kind == "word" and not wants_value:
            statements.append((token.text, offset, end))
            wants_value = True
            continue
        statements[-1] = (*statements[-1][:2], end)
        depth += (token.text in ("{", "[", "<")) - (token.text in ("}", "]", ">"))
        wants_value = wants_value and token.text == ":"
    return [slice(start, end) for name, start, end in statements if name == field]


def _comments_in(text: str) -> Iterator[str]:
    for line in text.split("\n"):
        code_ends = max((offset + len(token.text) for token, offset in _tokens_with_offsets(line)), default=0)
        if comment := line[code_ends:].strip():
            yield comment
