"""The chat logic of this backend, for a model that runs elsewhere. `runtime/tokenizer_process.py` serves it."""

import collections
import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

import transformers
from packaging.version import Version

from despina.backend import BackendError
from despina.core.errors import Code, ServingError, invalid, quote
from despina.core.limits import MIB
from despina.core.parameters import CHAT_TEMPLATE, CHAT_TOKENIZER
from despina.runtime.backends.llm.chat import ChatTemplate
from despina.runtime.backends.llm.options import local_folder
from despina.runtime.backends.llm.parameters import parse_json
from despina.runtime.backends.llm.reply import ReplyParser, ReplyParts
from despina.runtime.backends.llm.tools import Json, ToolUse, read_tool_use

_MAX_CHARACTERS = 4 * MIB
_MAX_ENCODED = MIB // 2  # characters, which can take seconds and 200 MB while the model's other chats wait
# vLLM and TensorRT-LLM may pin a transformers that is older than the response parser.
_CAN_PARSE = Version(transformers.__version__) >= Version("5.27")


def load_tokenizer(name: str, folder: str, arguments: Json, template: str) -> Any:
    """Loads the tokenizer `name`, or else the one that an engine with these `arguments` uses. Raises ServingError."""
    revision = None
    if not name:
        name = str(arguments.get("tokenizer") or arguments.get("model") or "")
        revision = arguments.get("tokenizer_revision") or arguments.get("revision")
    fix = f"name one with --tokenizer, or with the config parameter {CHAT_TOKENIZER}"
    if not name:
        raise ServingError(Code.UNSUPPORTED, f"the model's engine arguments name no tokenizer; {fix}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            local_folder(name, Path(folder)) or name,
            revision=revision,
            cache_dir=arguments.get("download_dir"),
            trust_remote_code=arguments.get("trust_remote_code") is True,
        )
    except (BackendError, OSError, ValueError) as error:
        problem = f"cannot load the tokenizer {quote(name)}: {' '.join(str(error).split())}"
        raise ServingError(Code.UNSUPPORTED, f"{problem}; {fix}") from None
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


class TokenizerService:
    """The calls that the server can make on one tokenizer. A `session` stands for one call of a client's."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer)
        self._special = {id: each.content for id, each in tokenizer.added_tokens_decoder.items() if each.special}
        self._any_special = re.compile("|".join(map(re.escape, self._special.values())) or r"\A\Z")
        self._parsers: dict[int, dict[int, ReplyParser]] = {}  # by session, and then by choice

    def answer(self, method: str, arguments: Json, ended_sessions: list[int]) -> Any:
        for session in ended_sessions:
            self._parsers.pop(session, None)
        return getattr(self, method)(**arguments)

    def prepare(self, session: int, chat: Json, has_format: bool) -> Json:
        """Returns a chat's prompt, the functions that it may call, and whether its reply has to go through `parse`."""
        prompt, tools = self._render(chat)
        functions, is_required = [*tools.callable.values()] if tools else [], bool(tools and tools.is_required)
        facts = {"prompt": prompt, "functions": functions, "is_required": is_required}
        if has_format or is_required or not (tools or _CAN_PARSE):
            return facts
        if not _CAN_PARSE:
            fix = "install transformers>=5.27 beside Despina, or give a tool_choice that requires a call"
            raise invalid(f"transformers {transformers.__version__} cannot parse tool calls; {fix}")
        plan = self._template.plan_reply(prompt, None, tools, True)
        if not (template := plan.response_template()):
            return facts
        make = functools.partial(ReplyParser, plan, template, prompt, self._special)
        self._parsers.setdefault(session, collections.defaultdict(make))
        return facts | {"is_parsed": True, "needs_special_tokens": bool(make().delimiters)}

    def parse(self, session: int, choice: int, text: str, finish_reason: str | None, begins: bool) -> Json | None:
        """Returns the content, reasoning and tool calls that more of a reply's text completes.

        Returns None if this process has not seen the reply's beginning, since it has replaced one that did.
        """
        if session not in self._parsers or not (begins or choice in self._parsers[session]):
            return None
        if begins:
            self._parsers[session].pop(choice, None)
        parser, parts = self._parsers[session][choice], ReplyParts()
        if parser.delimiters:
            text = self._any_special.sub(lambda found: found[0] * (found[0] in parser.delimiters.values()), text)
        if not parser.is_complete:  # the engine cannot be stopped at the last call that is allowed
            parser.add(text, parts, finish_reason)
        return dataclasses.asdict(parts)

    def count(self, text: str, is_prompt: bool = False) -> int:
        return len(self._encode(text, is_prompt))

    def describe(self, asked: Json) -> Json:
        """Returns the answer of /tokenize for a prompt or a chat, or that of /detokenize for `input_ids`."""
        tokenizer = self._tokenizer
        if ids := asked.get("input_ids"):
            if not all(0 <= each < len(tokenizer) for each in ids) or len(ids) > _MAX_ENCODED:
                raise invalid(f"tokens must be up to {_MAX_ENCODED} ids, from 0 to {len(tokenizer) - 1}")
            return {"prompt": tokenizer.decode(ids, clean_up_tokenization_spaces=False)}
        text = self._render(asked)[0] if "messages" in asked else asked["text_input"]
        tokens = self._encode(text, asked.get("add_special_tokens", True))  # as the engines do, also for a chat
        pieces = tokenizer.convert_ids_to_tokens(tokens) if asked.get("return_token_strs") else None
        return {"count": len(tokens), "max_model_len": None, "tokens": tokens, "token_strs": pieces}

    def _render(self, chat: Json) -> tuple[str, ToolUse | None]:
        if not self._tokenizer.chat_template:
            fix = f"name a file with --chat-template, or with the config parameter {CHAT_TEMPLATE}"
            raise invalid(f"this model's tokenizer has no chat template; {fix}")
        is_parallel, opens_reply = (chat.get(name, True) for name in ("parallel_tool_calls", "add_generation_prompt"))
        tools = read_tool_use(chat.get("tools", "[]"), chat.get("tool_choice", "auto"), is_parallel)
        variables = parse_json("chat_template_kwargs", chat.get("chat_template_kwargs", "{}"), dict)
        return _checked(self._template.render(chat["messages"], tools, variables, opens_reply), _MAX_CHARACTERS), tools

    def _encode(self, text: str, adds_special: bool) -> list[int]:
        text = _checked(text, _MAX_ENCODED)
        return list(self._tokenizer(text, add_special_tokens=adds_special, verbose=False)["input_ids"])


def _checked(prompt: str, limit: int) -> str:
    if len(prompt) > limit:
        raise invalid(f"the prompt has {len(prompt)} characters; the limit is {limit}")
    return prompt
