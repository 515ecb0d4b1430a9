"""Downloads T5, converts it, and holds the result to transformers' own `generate`."""

import runpy
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from graphs import write_graphs
from transformers import AutoTokenizer, T5ForConditionalGeneration

CHECKPOINT = "google-t5/t5-small"
GREEDY = Path(__file__).parent / "translate" / "1" / "greedy.py"
CHECK_PROMPT = (
    "translate English to German: The weather is cold today, so we stay at home and read books. "
    "Tomorrow the children will go to school by train, and their parents will paint the house."
)


def convert(folder: Path) -> None:
    try:
        t5 = T5ForConditionalGeneration.from_pretrained(CHECKPOINT).eval()
        tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT).backend_tokenizer
    except OSError as error:
        sys.exit(f"Can't download {CHECKPOINT}: {error}")
    write_graphs(t5, folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    check_tokens(t5, folder, np.array([tokenizer.encode(CHECK_PROMPT).ids], np.int64))


def check_tokens(t5: T5ForConditionalGeneration, folder: Path, input_ids: np.ndarray) -> None:
    sessions = {
        f"t5_{file.stem}": onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        for file in folder.glob("*.onnx")
    }

    def call(model: str, inputs: dict[str, np.ndarray], output_names: list[str]) -> dict[str, np.ndarray]:
        return dict(zip(output_names, sessions[model].run(output_names, inputs), strict=True))

    greedy = runpy.run_path(str(GREEDY))
    tokens = greedy["generate"](call, input_ids)
    reference = t5.generate(torch.from_numpy(input_ids), do_sample=False, max_new_tokens=greedy["MAX_TOKENS"])
    expected = reference[0, 1:].tolist()  # without the start token
    if tokens != expected:
        sys.exit(f"The ONNX graphs generate {tokens}, but transformers generates {expected}")
