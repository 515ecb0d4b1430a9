"""Reads a config that does not parse as its fixes would leave it, so that its other faults show in the same run."""

import contextlib
import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from despina.core.text import decode
from despina.repository import syntax
from despina.repository.faults import Fault, Source
from despina.repository.model import check_enums
from despina.repository.outline import Entry, build_outline, tokenize
from despina.repository.pbtxt import new_config
from despina.tools.check.findings import Findings, PatientReport


def read_mended(file: Path, findings: Findings) -> tuple[Any, Source] | None:
    """None if there is doubt about what was meant: a wrong guess would bring errors that are not there."""
    try:
        tokens = list(tokenize(decode(file.read_bytes(), "replace")))
    except OSError:
        return None
    if not syntax.has_sound_outline(tokens):
        return None
    outline, config = build_outline(tokens), new_config()
    has_changed = True
    while has_changed:  # a block's own faults show once it has its right name
        findings.errors(Fault(file, *each) for each in syntax.against_schema(outline, config.DESCRIPTOR))
        has_changed = _rename(outline, config.DESCRIPTOR)
    if any(syntax.bad_escapes(tokens)):
        return None
    report = PatientReport(Source(file, outline))
    with contextlib.suppress(text_format.ParseError, ValueError):
        text_format.Parse(" ".join(_words(outline, config.DESCRIPTOR)), config)
        check_enums(config, report)
        findings.take(report)
        return None if report.faults else (config, report.source)
    return None


def _rename(block: Entry, descriptor: Any) -> bool:
    has_changed = False
    for entry in block.children:
        if field := descriptor.fields_by_name.get(entry.name):
            has_changed |= bool(field.message_type) and _rename(entry, field.message_type)
        elif meant := syntax.field_meant(entry.name, descriptor):
            entry.name, has_changed = meant, True
    return has_changed


def _words(block: Entry, descriptor: Any) -> Iterator[str]:
    """A name that is still unknown stays, and so fails to parse, unless it is a plain value like no field's."""
    for entry in block.children:
        field = descriptor.fields_by_name.get(entry.name)
        if field is None:
            if not entry.scalar or difflib.get_close_matches(entry.name, descriptor.fields_by_name):
                yield entry.name or "?"
        elif entry.scalar:
            yield f"{entry.name}: {_value(entry.scalar.text, entry.scalar.kind == 'string', field)}"
        else:
            yield f"{entry.name} {{"
            yield from _words(entry, field.message_type) if field.message_type else ()
            yield "}"


def _value(text: str, is_quoted: bool, field: Any) -> str:
    if field.type == field.TYPE_STRING:
        return text if is_quoted else f'"{text}"'
    bare = "".join((text[1:-1] if is_quoted else text).split())
    if field.enum_type and bare not in field.enum_type.values_by_name:
        return syntax.enum_meant(bare, field.enum_type) or bare
    return bare
