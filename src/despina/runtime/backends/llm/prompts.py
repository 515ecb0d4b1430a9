"""Reads a request's prompt into tokens."""

import json
from dataclasses import dataclass
from typing import Any

from despina.core.errors import invalid
from despina.runtime.backends.llm.chat import ChatTemplate
from despina.runtime.backends.llm.loading import LoadedLlm
from despina.runtime.backends.llm.parameters import parse_json, pop_switch
from despina.runtime.backends.llm.tools import ToolUse, read_tool_use

_PROMPTS = ("text_input", "messages", "input_ids")


@dataclass(frozen=True)
class Prompt:
    """A request's prompt, after any chat template."""

    source: str  # the name of its input
    text: str
    tokens: list[int]
    tools: ToolUse | None = None


class PromptReader:
    """One model's reader of prompts. The OpenAI routes know an overlong one by how its error begins."""

    def __init__(self, loaded: LoadedLlm, special_tokens: dict[int, str]) -> None:
        self._loaded, self._special_tokens = loaded, special_tokens
        self._longest_token = max(map(len, loaded.tokenizer.get_vocab()))
        self.template = ChatTemplate(loaded.tokenizer)

    def read(self, given: dict[str, Any], only_tokenizes: bool) -> Prompt:
        """Takes from `given` the one of text_input, messages and input_ids that it has, and what belongs to that."""
        loaded = self._loaded
        if len(names := [name for name in _PROMPTS if name in given]) != 1:
            raise invalid(f"give the prompt as text_input, or else as messages or input_ids; got {len(names)} of these")
        name, value = names[0], given.pop(names[0])
        is_parallel = pop_switch(given, "parallel_tool_calls", default=True)
        tools = read_tool_use(str(given.pop("tools", "[]")), str(given.pop("tool_choice", "auto")), is_parallel)
        variables = parse_json("chat_template_kwargs", str(given.pop("chat_template_kwargs", "{}")), dict)
        opens_reply = pop_switch(given, "add_generation_prompt", default=True)
        adds_special = pop_switch(given, "add_special_tokens", default=name == "text_input")
        if name != "messages" and (tools or variables):
            raise invalid(f"tools and chat_template_kwargs need the prompt as messages, not as {name}")
        if name == "input_ids":
            if not (isinstance(value, list) and all(0 <= token < loaded.vocabulary for token in value)):
                raise invalid(f"input_ids must be a tensor of token ids from 0 to {loaded.vocabulary - 1}")
            if not only_tokenizes or len(value) > self._most_characters:
                self._check_length(value)
            return Prompt(name, loaded.tokenizer.decode(value, clean_up_tokenization_spaces=False), value)
        text = self.template.render(str(value), tools, variables, opens_reply) if name == "messages" else str(value)
        if len(text) > self._most_characters or (not only_tokenizes and self._begins_too_long(text)):
            problem = f"the prompt has {len(text)} characters, far more than the model's context"
            raise invalid(f"{problem} of {loaded.context} tokens; shorten it")
        tokens = loaded.tokenizer(text, add_special_tokens=adds_special, verbose=False)["input_ids"]
        if name == "messages" and not adds_special and len(tokens) <= loaded.context:
            written = json.dumps([json.loads(str(value)), tools and tools.shown, variables], ensure_ascii=False)
            if any(self._special_tokens[each] in written for each in self._special_tokens.keys() & tokens):
                tokens = self.template.tokenize(str(value), tools, variables, opens_reply)
        return Prompt(name, text, tokens, tools)

    def tokens_to_run(self, prompt: Prompt) -> list[int]:
        """Returns the tokens that generation starts from, or refuses a prompt that the context has no room for."""
        first = self._loaded.tokenizer.bos_token_id
        if not prompt.tokens and (first is None or prompt.source == "input_ids"):
            raise invalid("the prompt is empty, and this model has no token to begin with")
        self._check_length(prompt.tokens)
        return prompt.tokens or [first]

    @property
    def _most_characters(self) -> int:
        """The longest text to tokenize. A longer one cannot fit, and would keep other requests waiting."""
        return 4 * self._longest_token * self._loaded.context

    def _begins_too_long(self, text: str) -> bool:
        """Returns whether the start of a long text is already far too long, which saves tokenizing all of it."""
        context = self._loaded.context
        start = text[: 16 * context]
        return start != text and len(self._loaded.tokenizer(start, verbose=False)["input_ids"]) > 2 * context

    def _check_length(self, tokens: list[int]) -> None:
        context, is_shared = self._loaded.context, self._loaded.first_token is None
        if len(tokens) + is_shared > context:
            problem = f"the prompt has {len(tokens)} tokens, but the model's context is {context} tokens"
            raise invalid(f"{problem}{', the answer included' * is_shared}; shorten it")
