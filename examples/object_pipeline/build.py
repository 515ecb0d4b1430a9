"""Build a model repository: the files in models/, with DETR and ResNet-50 from Hugging Face."""

import argparse
import shutil
import sys
from pathlib import Path

from transformers import (
    ConvNextImageProcessorPil,
    DetrConfig,
    DetrForObjectDetection,
    DetrImageProcessorPil,
    ResNetConfig,
    ResNetForImageClassification,
)

DETR = "facebook/detr-resnet-50"
RESNET = "microsoft/resnet-50"


def load_detr() -> DetrForObjectDetection:
    """Load DETR with transformers' own ResNet as its backbone. The checkpoint's would need timm and torchvision."""
    config = DetrConfig.from_pretrained(DETR)
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    # The two are the same network, with other names for its weights.
    names = {r"model\.conv1\.": "model.embedder.embedder.convolution."}
    names[r"model\.bn1\."] = "model.embedder.embedder.normalization."
    layers = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for n in range(3):
        layers |= {f"conv{n + 1}": f"layer.{n}.convolution", f"bn{n + 1}": f"layer.{n}.normalization"}
    for stage in range(4):
        for old, new in layers.items():
            names[rf"\.layer{stage + 1}\.(\d+)\.{old}\."] = rf".encoder.stages.{stage}.layers.\1.{new}."
    detr, report = DetrForObjectDetection.from_pretrained(
        DETR, config=config, key_mapping=names, output_loading_info=True
    )
    if report["missing_keys"]:
        sys.exit(f"{DETR} has no weights for {sorted(report['missing_keys'])}")
    return detr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path, help="the folder to write the models into")
    repository = parser.parse_args().repository
    try:
        detector = load_detr(), DetrImageProcessorPil.from_pretrained(DETR)
        classifier = (
            ResNetForImageClassification.from_pretrained(RESNET),
            ConvNextImageProcessorPil.from_pretrained(RESNET),
        )
    except OSError as error:
        sys.exit(f"Can't download {DETR} and {RESNET}: {error}")

    shutil.copytree(Path(__file__).with_name("models"), repository, dirs_exist_ok=True)
    (repository / "objects" / "1").mkdir(exist_ok=True)
    for name, (model, processor) in {"detector": detector, "classifier": classifier}.items():
        model.save_pretrained(repository / name / "1", save_original_format=False)
        processor.save_pretrained(repository / name / "1")
    print(f"Wrote detector, classifier and objects to {repository}")


if __name__ == "__main__":
    main()
