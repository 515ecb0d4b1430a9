"""Build a model repository: the files in models/, with MiniLM's weights and tokenizer from Hugging Face."""

import argparse
import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

CHECKPOINT = "Xenova/all-MiniLM-L6-v2"
DOWNLOADS = {"tokenizer.json": "tokenizer/1/tokenizer.json", "onnx/model.onnx": "minilm/1/model.onnx"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path, help="the folder to write the models into")
    repository = parser.parse_args().repository
    try:
        files = {target: hf_hub_download(CHECKPOINT, name) for name, target in DOWNLOADS.items()}
    except OSError as error:
        sys.exit(f"Can't download {CHECKPOINT}: {error}")

    shutil.copytree(Path(__file__).with_name("models"), repository, dirs_exist_ok=True)
    for model in ("minilm", "embed"):
        (repository / model / "1").mkdir(exist_ok=True)
    for target, file in files.items():
        shutil.copyfile(file, repository / target)
    print(f"Wrote tokenizer, minilm, pooling and embed to {repository}")


if __name__ == "__main__":
    main()
