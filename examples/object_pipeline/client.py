"""Print the objects in a picture: where each is, what DETR calls it, and what ResNet does."""

import argparse
import sys
from pathlib import Path

import numpy as np
import tritonclient.http
from PIL import Image, ImageOps
from tritonclient.utils import InferenceServerException


def find_objects(url: str, path: Path) -> list[tuple[np.ndarray, bytes, bytes, float]]:
    with Image.open(path) as picture:
        pixels = np.asarray(ImageOps.exif_transpose(picture).convert("RGB"))
    image = tritonclient.http.InferInput("IMAGE", list(pixels.shape), "UINT8")
    image.set_data_from_numpy(pixels)
    with tritonclient.http.InferenceServerClient(url, network_timeout=300) as client:
        result = client.infer("objects", [image])
    boxes, kinds, labels, scores = map(result.as_numpy, ["BOXES", "KINDS", "LABELS", "SCORES"])
    return list(zip(boxes, kinds.ravel(), labels.ravel(), scores.ravel(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--url", default="localhost:8000", metavar="HOST:PORT")
    arguments = parser.parse_args()
    try:
        objects = find_objects(arguments.url, arguments.image)
    except (InferenceServerException, OSError) as error:
        sys.exit(f"Can't send {arguments.image} to {arguments.url}: {error}")
    for box, kind, label, score in objects:
        corners = " ".join(f"{each:4.0f}" for each in box)
        print(f"{corners}  {kind.decode()}: {label.decode()} ({score:.0%})")
    if not objects:
        print("Nothing found")


if __name__ == "__main__":
    main()
