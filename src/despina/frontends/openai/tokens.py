"""POST /tokenize and /detokenize, in vLLM's form and in llama.cpp's."""

from typing import Any

import msgspec

from despina.core.errors import listing, quote
from despina.engine.background import convert_in_thread
from despina.engine.models.model import LoadedModel
from despina.frontends.openai.adapters.inputs import served_inputs
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.chats import read_chat
from despina.frontends.openai.errors import BadParameter
from despina.frontends.openai.exchange import OpenAiRequests

Json = dict[str, Any]

_SWITCHES = ("add_special_tokens", "add_generation_prompt", "return_token_strs")


async def tokenize(exchange: OpenAiRequests, body: OpenAiBody) -> Json:
    """Answers with the tokens that the model would read for a prompt or a chat."""
    model = await _find_model(exchange, body)
    asked: Json = {name: value for name in _SWITCHES if (value := body.take(name, bool)) is not None}
    if (text := body.take("prompt", str)) is not None:
        asked["text_input"] = text
    elif (text := body.take("content", str)) is not None:
        asked |= {"text_input": text, "add_special_tokens": body.take("add_special", bool, default=False)}
    else:
        asked |= await convert_in_thread(body.size, read_chat, body, served_inputs(model))
    body.refuse_rest({"continue_final_message": (False,), "with_pieces": (False,), "parse_special": (True,)})
    return await _ask(exchange, model, asked)


async def detokenize(exchange: OpenAiRequests, body: OpenAiBody) -> Json:
    """Answers with the text of token ids."""
    model = await _find_model(exchange, body)
    tokens = body.require("tokens", list)
    body.refuse_rest()
    if not {*map(type, tokens)} <= {int}:
        raise BadParameter("tokens", f"'tokens' must be an array of token ids, got {quote(tokens)}")
    text = (await _ask(exchange, model, {"input_ids": tokens}))["prompt"] if tokens else ""
    return {"prompt": text, "content": text}


async def _find_model(exchange: OpenAiRequests, body: OpenAiBody) -> LoadedModel:
    """Returns the language model that a call names or, if it names none, the only one that is loaded."""
    name = body.take("model", str)
    names = [name] if name else [each for each, at in exchange.engine.served_models(exchange.context).items() if at]
    models = [model for each in names if "tokenize" in served_inputs(model := await exchange.find(each))]
    if name and not models:
        raise BadParameter("model", f"model {quote(name)} cannot tokenize; name a language model")
    if len(models) != 1:
        raise BadParameter(
            "model", f"'model' is required; the language models are {listing(each.name for each in models)}"
        )
    return models[0]


async def _ask(exchange: OpenAiRequests, model: LoadedModel, asked: Json) -> Json:
    if model.chat and model.chat.tokenizer:
        return dict(await model.chat.tokenizer.call("describe", asked=asked))
    responses = [outputs async for _, outputs, _ in exchange.run(model, [asked | {"tokenize": True}])]
    return msgspec.json.decode(responses[0]["text_output"].item(), type=Json)
