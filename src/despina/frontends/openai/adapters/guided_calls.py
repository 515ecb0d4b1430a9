"""Makes an engine call a tool by guided decoding, for which it takes only a JSON schema."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from despina.frontends.openai.errors import BadParameter
from despina.runtime.backends.llm.structured import AnswerFormat

Json = dict[str, Any]


@dataclass(frozen=True)
class GuidedCall:
    """A reply that is one call of any of `functions` or, if there is an `answer`, that instead."""

    functions: list[Json]
    answer: AnswerFormat | None

    def format(self) -> AnswerFormat:
        """Returns the reply's schema: the arguments alone if it can be only one thing, and otherwise with a name."""
        schemas = [{"type": "object", **(each.get("parameters") or {"properties": {}})} for each in self.functions]
        if self._is_known:
            return AnswerFormat("json", schemas[0])
        options = [_call_schema(each["name"], f"#/$defs/part{at}") for at, each in enumerate(self.functions)]
        if self.answer:
            if self.answer.kind != "json":
                raise BadParameter("tools", "on this model, tools go only with a format that is JSON; leave one out")
            options.append({"$ref": f"#/$defs/part{len(schemas)}"})
            schemas.append(self.answer.value)
        parts = {f"part{at}": _moved(schema, f"#/$defs/part{at}") for at, schema in enumerate(schemas)}
        return AnswerFormat("json", {"anyOf": options, "$defs": parts})

    def read(self, text: str) -> Json | None:
        """Returns the call that a whole reply makes, with its arguments as text. None if it is not a call."""
        names = [each["name"] for each in self.functions]
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(text):
                case dict() if self._is_known:
                    return {"name": names[0], "arguments": text.strip()}
                case {"name": name, "arguments": dict(arguments), **rest} if name in names and not rest:
                    return {"name": name, "arguments": json.dumps(arguments)}
        return None

    @property
    def _is_known(self) -> bool:
        return len(self.functions) == 1 and not self.answer


def _call_schema(name: str, arguments: str) -> Json:
    properties = {"name": {"type": "string", "enum": [name]}, "arguments": {"$ref": arguments}}
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def _moved(schema: Json, place: str) -> Any:
    """Returns a schema whose references to its own parts still hold once it lies at `place`."""
    return json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "{place}'))
