"""Export T5 from Hugging Face as a model repository: three ONNX models, and a Python model that drives them."""

import argparse
import shutil
from pathlib import Path

from cache import converted_t5

TRANSLATE = Path(__file__).parent / "translate"
PARTS = ("encoder", "decoder", "decoder_with_past")

# The server reads each part's inputs and outputs from its ONNX file. One instance each: a worker group has as many
# processes as its largest member has instances.
PART_CONFIG = """\
backend: "onnxruntime"
instance_group [{ kind: KIND_CPU count: 1 }]
"""
WORKER_GROUP = 'parameters { key: "worker_group" value { string_value: "t5" } }\n'


def lay_out(converted: Path, repository: Path, worker_group: bool) -> None:
    def write_model(name: str, config: str, files: dict[str, Path]) -> None:
        (repository / name / "1").mkdir(parents=True, exist_ok=True)
        (repository / name / "config.pbtxt").write_text(config + WORKER_GROUP if worker_group else config)
        for file_name, source in files.items():
            shutil.copyfile(source, repository / name / "1" / file_name)

    for part in PARTS:
        write_model(f"t5_{part}", PART_CONFIG, {"model.onnx": converted / f"{part}.onnx"})
    files = [*(TRANSLATE / "1").glob("*.py"), converted / "tokenizer.json"]
    write_model("translate", (TRANSLATE / "config.pbtxt").read_text(), {file.name: file for file in files})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path, help="the model repository to create, or to add to")
    parser.add_argument("--worker-group", action="store_true", help="run all four models in one process")
    arguments = parser.parse_args()
    lay_out(converted_t5(), arguments.repository, arguments.worker_group)
    print(f"Wrote {arguments.repository}")


if __name__ == "__main__":
    main()
