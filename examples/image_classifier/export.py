"""Export a ResNet-50 from Hugging Face as an ONNX model repository."""

import argparse
import sys
from pathlib import Path

import torch
from transformers import ResNetForImageClassification

CHECKPOINT = "microsoft/resnet-50"
MODEL_NAME = "resnet50"
IMAGE_SIZE = 224
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

CONFIG = """\
backend: "onnxruntime"
max_batch_size: 16
input [{{ name: "IMAGE" data_type: TYPE_UINT8 dims: [{size}, {size}, 3] }}]
output [{{ name: "PROBABILITIES" data_type: TYPE_FP32 dims: [{classes}] label_filename: "labels.txt" }}]
dynamic_batching {{}}
instance_group [{{ kind: KIND_CPU }}]
"""


class Classifier(torch.nn.Module):
    """RGB pixels in, probabilities out: clients send a quarter of the bytes and need no ImageNet constants."""

    def __init__(self, resnet: ResNetForImageClassification) -> None:
        super().__init__()
        self.resnet = resnet
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN))
        self.register_buffer("std", torch.tensor(IMAGENET_STD))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        normalized = (images.float() / 255 - self.mean) / self.std
        return self.resnet(normalized.permute(0, 3, 1, 2)).logits.softmax(dim=1)


def export(resnet: ResNetForImageClassification, model_folder: Path) -> None:
    labels = [label for _, label in sorted(resnet.config.id2label.items())]
    (model_folder / "1").mkdir(parents=True, exist_ok=True)
    # Two images, because the exporter would fix a dimension of size 1.
    example = torch.zeros((2, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=torch.uint8)
    torch.onnx.export(
        Classifier(resnet).eval(),
        (example,),
        model_folder / "1" / "model.onnx",
        input_names=["IMAGE"],
        output_names=["PROBABILITIES"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
        verbose=False,
    )
    (model_folder / "labels.txt").write_text("".join(f"{label}\n" for label in labels), encoding="utf-8")
    (model_folder / "config.pbtxt").write_text(CONFIG.format(size=IMAGE_SIZE, classes=len(labels)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path, help="the model repository to create, or to add to")
    model_folder = parser.parse_args().repository / MODEL_NAME
    try:
        resnet = ResNetForImageClassification.from_pretrained(CHECKPOINT)
    except OSError as error:
        sys.exit(f"Can't download {CHECKPOINT}: {error}")
    export(resnet, model_folder)
    print(f"Wrote {model_folder}")


if __name__ == "__main__":
    main()
