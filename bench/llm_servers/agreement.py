"""Checks a server's answers against the model in FP32, on transformers."""

from collections.abc import Sequence

from bench.errors import BenchError
from bench.frameworks.llm import MODEL
from bench.llm_servers.client import Completion, Prompt

# 8-bit weights agree on about 95%, and quantising that harms the model on about two thirds.
MIN_PERCENT = 80
MAX_SCORED_TOKENS = 3000  # of prompts and answers together, which bounds the time that the check takes


class Fp32Reference:
    """The unquantised model, which says what token it would have chosen at each place in an answer."""

    def __init__(self, model: str = MODEL) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")

    def check(self, server: str, answers: Sequence[Completion]) -> float:
        """Returns the percentage of the answers' tokens that the model would choose too, given those before.

        Fails if that is under MIN_PERCENT, or if the server counted other tokens in a prompt than the tokenizer does.
        """
        matches: list[bool] = []
        scored = 0
        for answer in answers:
            prompt = self._encode(answer.prompt)
            if answer.prompt_tokens != len(prompt):
                raise BenchError(f"{server} counted {answer.prompt_tokens} tokens in a prompt of {len(prompt)}")
            if scored < MAX_SCORED_TOKENS:
                matches += self._compare(prompt, self._encode(answer.text))
                scored += len(prompt) + answer.tokens
        percent = 100 * sum(matches) / max(len(matches), 1)
        if percent < MIN_PERCENT:
            raise BenchError(
                f"wrong answers from {server}: {percent:.0f}% of {len(matches)} tokens agree with FP32, and at least "
                f"{MIN_PERCENT}% must. The first is {answers[0].text!r}"
            )
        return percent

    def _encode(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str):
            prompt = str(self._tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False))
        return list(self._tokenizer.encode(prompt, add_special_tokens=False))

    def _compare(self, prompt: list[int], answer: list[int]) -> list[bool]:
        """Returns whether each token of `answer` is the model's choice, up to where the model would end the answer."""
        import torch

        with torch.inference_mode():
            logits = self._model(torch.tensor([prompt + answer]), logits_to_keep=len(answer) + 1).logits
        choices = logits[0, :-1].argmax(-1).tolist()
        # With `ignore_eos`, llama.cpp takes the next best token there, while Despina leaves the end out of the text.
        end = next((at for at, token in enumerate(choices) if token in self._tokenizer.all_special_ids), len(choices))
        return [chosen == given for chosen, given in zip(choices[:end], answer, strict=False)]
