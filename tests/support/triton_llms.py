"""Stand-ins for Triton's vLLM and TensorRT-LLM models, with the real ones' tensors and ways of answering.

Each writes the inputs of its last request to `asked.json`, and says what is in `answer.txt`, three characters a token.
If that begins with "Error", it is the message of an error. If it ends with "...", a stream runs until it is cancelled.
A stream's last response waits while the file `pause` exists.
"""

import json

from tests.support.repositories import parameters, python_model, write_model

DECOUPLED = "model_transaction_policy { decoupled: true }\n"
PROMPT_TOKENS = 7

SOURCE = """
from pathlib import Path

class TritonPythonModel:
    def initialize(self, args):
        self.root = Path(args["model_repository"]).parent.parent
        config = json.loads(args["model_config"])
        self.outputs = {each["name"]: each for each in config["output"]}
        self.is_batched = config["max_batch_size"] > 0
        self.is_decoupled = config.get("model_transaction_policy", {}).get("decoupled")
        self.accumulates = "accumulate_tokens" in config["parameters"] or "stop_reason" in self.outputs

    def execute(self, requests):
        answers = [list(self.answer(request)) for request in requests]
        if not self.is_decoupled:
            return [response for (response,) in answers]
        for request, responses in zip(requests, answers):
            sender = request.get_response_sender()
            for response in responses[:-1]:
                sender.send(response)
            if (self.root / "answer.txt").read_text().endswith("..."):
                while not sender.is_cancelled():
                    time.sleep(0.01)
                responses[-1] = pb_utils.InferenceResponse(error=pb_utils.TritonError("Request cancelled by client"))
            while (self.root / "pause").exists():
                time.sleep(0.01)
            sender.send(responses[-1], flags=1)

    def answer(self, request):
        arrays = {each.name(): each.as_numpy() for each in request.inputs()}
        asked = {name: array.tolist() for name, array in arrays.items()} | json.loads(request.parameters())
        (self.root / "asked.json").write_text(json.dumps(asked, default=bytes.decode))
        given = {name: array.ravel()[0] for name, array in arrays.items()}
        if "embedding_request" in given:
            wanted = json.loads(given["embedding_request"])
            vector = [len(wanted["input"]), 0.5, 0.25][: wanted["pooling_params"].get("dimensions", [3])[0]]
            yield self.response(given, text_output=json.dumps(vector), num_input_tokens=PROMPT_TOKENS)
            return
        assert "sampling_param_stop" not in given, "the tokenizer takes no bytes"
        limit = given.get("max_tokens") or given.get("sampling_param_max_tokens")
        limit = limit or int(json.loads(given["sampling_parameters"])["max_tokens"])
        text = (self.root / "answer.txt").read_text()
        if text.startswith("Error"):
            yield pb_utils.InferenceResponse(error=pb_utils.TritonError(text))
            return
        tokens = [text[at : at + 3] for at in range(0, len(text), 3)]
        reason, tokens = "length" if len(tokens) > limit else "stop", tokens[:limit]
        if not (given.get("exclude_input_in_output") or given.get("sampling_param_exclude_input_from_output")):
            tokens[0] = given["text_input"].decode() + tokens[0]
        step = 1 if given.get("stream") or given.get("streaming") else len(tokens)
        assert step == len(tokens) or self.is_decoupled, "Streaming is only supported in decoupled mode."
        for at in range(0, len(tokens), step):
            yield self.response(
                given,
                text_output="".join(tokens[0 if self.accumulates else at : at + step]),
                finish_reason=reason if at + step >= len(tokens) else "None",
                num_input_tokens=PROMPT_TOKENS,
                num_output_tokens=step,
            )

    def response(self, given, **values):
        def tensor(name):
            array = np.array([values[name]], pb_utils.triton_string_to_numpy(self.outputs[name]["data_type"]))
            return pb_utils.Tensor(name, array[None] if self.is_batched else array)

        names = [name for name in values if name == "text_output" or given.get(f"return_{name}")]
        return pb_utils.InferenceResponse([*map(tensor, names)])
""".replace("PROMPT_TOKENS", str(PROMPT_TOKENS))


def _tensors(role, extra="", dims="1", **names_by_type):
    return "".join(
        f'{role} {{ name: "{name}" data_type: TYPE_{kind} dims: [{dims}] {extra} }}\n'
        for kind, names in names_by_type.items()
        for name in names.split()
    )


def _optional(**arguments):
    return _tensors("input", "optional: true", **arguments)


OLD_VLLM = (
    _tensors("input", STRING="text_input")
    + _optional(dims="-1", STRING="image")
    + _optional(
        STRING="sampling_parameters",
        BOOL="stream exclude_input_in_output return_finish_reason return_cumulative_logprob return_logprobs "
        "return_num_input_tokens return_num_output_tokens",
    )
    + _tensors("output", UINT32="num_input_tokens")
    + _tensors("output", dims="-1", STRING="text_output finish_reason logprobs", UINT32="num_output_tokens")
    + _tensors("output", dims="-1", FP32="cumulative_logprob")
    + DECOUPLED
)
VLLM = OLD_VLLM + _optional(STRING="embedding_request")
# The tensors of tensorrt_llm_bls, but for those of images, draft models, logits and metrics.
INFLIGHT_BATCHER = (
    "max_batch_size: 4\n"
    + _tensors("input", STRING="text_input", INT32="max_tokens")
    + _optional(dims="-1", STRING="bad_words stop_words")
    + _optional(
        BOOL="stream exclude_input_in_output return_num_input_tokens return_num_output_tokens",
        INT32="end_id pad_id top_k min_tokens beam_width",
        FP32="top_p temperature length_penalty repetition_penalty presence_penalty frequency_penalty",
        UINT64="seed lora_task_id",
        STRING="guided_decoding_guide_type guided_decoding_guide",
    )
    + _optional(dims="-1, -1", FP16="lora_weights")
    + _optional(dims="-1, 3", INT32="lora_config")
    + _tensors("output", dims="-1", STRING="text_output")
    + _tensors("output", INT32="num_input_tokens num_output_tokens")
)
LLM_API = (
    _tensors("input", dims="-1", STRING="text_input")
    + _optional(dims="-1", STRING="sampling_param_stop")
    + _optional(
        BOOL="streaming stop sampling_param_exclude_input_from_output return_finish_reason return_stop_reason",
        INT32="sampling_param_max_tokens sampling_param_top_k sampling_param_best_of",
        FP32="sampling_param_temperature sampling_param_top_p sampling_param_frequency_penalty "
        "sampling_param_presence_penalty",
        UINT64="sampling_param_seed",
    )
    + _tensors("output", dims="-1", STRING="text_output finish_reason stop_reason")
    + DECOUPLED
)


class StandIns:
    """A repository of stand-ins, in `root`/models."""

    def __init__(self, root):
        self.root, self.repository = root, root / "models"
        self.say("Hello there!")

    def add(self, name, config, files={}, **values):  # noqa: B006
        python_model(self.repository, name, config + parameters(**values), SOURCE)
        return write_model(self.repository, name, None, files)

    def say(self, text):
        (self.root / "answer.txt").write_text(text)

    @property
    def asked(self):
        """The last request's inputs, as nested lists, and its parameters."""
        return json.loads((self.root / "asked.json").read_text())
