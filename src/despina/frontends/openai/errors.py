"""Errors as OpenAI's clients read them."""

import re

from despina.core.errors import Code, ServingError
from despina.frontends.http.responses import Response, error_headers, json_response, status_of
from despina.transport.http1.parsing import HttpError

_CODES = {401: "invalid_api_key", 404: "model_not_found"}
# A model's error has only a status and a message, so this is how the llm backend's for an overlong prompt begins.
_TOO_LONG = re.compile(r"the prompt has \d+ \w+, (but|far more than) the model's context")


class BadParameter(ServingError):
    """An invalid argument that names the parameter at fault, for the `param` of OpenAI's error object."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(Code.INVALID_ARG, message)
        self.name = name


def error_body(error: ServingError | HttpError) -> dict[str, object]:
    status = status_of(error)
    message, code = error.message, _CODES.get(status)
    if _TOO_LONG.match(message):
        code = "context_length_exceeded"
        message += f" ({code})"  # LangChain looks for it in the text
    details = {
        "message": message,
        "type": "server_error" if status >= 500 else "invalid_request_error",
        "param": error.name if isinstance(error, BadParameter) else None,
        "code": code if isinstance(error, ServingError) else None,
    }
    return {"error": details}


def openai_error_response(error: ServingError | HttpError) -> Response:
    start, text = json_response(error_body(error), status_of(error))
    return start + error_headers(error), text
