"""Print the three likeliest ImageNet classes of an image, through NVIDIA's tritonclient."""

import argparse
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http
from PIL import Image, ImageOps
from tritonclient.utils import InferenceServerException

MODEL_NAME = "resnet50"
RESIZED_SIZE = 256
IMAGE_SIZE = 224
CLASS_COUNT = 3
LIBRARIES = {"http": tritonclient.http, "grpc": tritonclient.grpc}
DEFAULT_URLS = {"http": "127.0.0.1:8000", "grpc": "127.0.0.1:8001"}


def load_image(path: Path) -> np.ndarray:
    """The centre of the image, cropped as for ImageNet evaluation, as a batch of one."""
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    square = ImageOps.fit(upright, (RESIZED_SIZE, RESIZED_SIZE), Image.Resampling.BICUBIC)
    return np.asarray(ImageOps.crop(square, (RESIZED_SIZE - IMAGE_SIZE) // 2))[np.newaxis]


def classify(pixels: np.ndarray, protocol: str, url: str) -> list[tuple[float, str]]:
    library = LIBRARIES[protocol]
    image = library.InferInput("IMAGE", list(pixels.shape), "UINT8")
    image.set_data_from_numpy(pixels)
    # With a class count, the server ranks the output and answers with "score:index:label" strings.
    top_classes = library.InferRequestedOutput("PROBABILITIES", class_count=CLASS_COUNT)
    with closing(library.InferenceServerClient(url)) as client:
        result = client.infer(MODEL_NAME, [image], outputs=[top_classes])
    classes = (entry.decode().split(":", 2) for entry in result.as_numpy("PROBABILITIES")[0])
    return [(float(score), label) for score, _, label in classes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--protocol", choices=LIBRARIES, default="http", help="default: %(default)s")
    parser.add_argument("--url", metavar="HOST:PORT", help="default: 127.0.0.1:8000, or :8001 for gRPC")
    arguments = parser.parse_args()
    url = arguments.url or DEFAULT_URLS[arguments.protocol]
    try:
        pixels = load_image(arguments.image)
    except OSError as error:
        sys.exit(f"Can't read the image: {error}")
    try:
        classes = classify(pixels, arguments.protocol, url)
    except (InferenceServerException, OSError) as error:
        sys.exit(f"The request to {url} failed: {error}")
    for probability, label in classes:
        print(f"{probability:.6f}  {label}")


if __name__ == "__main__":
    main()
