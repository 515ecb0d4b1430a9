"""examples/object_pipeline from end to end, as its README runs it."""

from collections import Counter
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
import torch
import tritonclient.grpc
from PIL import Image
from transformers import (
    ConvNextImageProcessorPil,
    DetrForObjectDetection,
    DetrImageProcessorPil,
    ResNetForImageClassification,
)

from tests.support.examples import build_repository, run_script
from tests.support.installing import CHECKOUT

EXAMPLE = CHECKOUT / "examples" / "object_pipeline"
PHOTOGRAPHS = Path(distribution("scikit-image").locate_file("skimage/data"))

# The first run downloads 270 MB of weights.
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return build_repository(EXAMPLE / "build.py", tmp_path_factory.mktemp("object_pipeline"))


@pytest.fixture(scope="module")
def server(repository, serve_for_module):
    return serve_for_module(repository)


def tiled_photographs():
    """Three each of a cat, a cup and an astronaut."""
    sheet = Image.new("RGB", (900, 600))
    for row, column in np.ndindex(3, 3):
        with Image.open(PHOTOGRAPHS / ["chelsea.png", "coffee.png", "astronaut.png"][(row + column) % 3]) as tile:
            sheet.paste(tile.resize((300, 200)), (300 * column, 200 * row))
    return sheet


@torch.inference_mode()
def objects_by_transformers(repository, picture):
    detr = DetrForObjectDetection.from_pretrained(repository / "detector/1")  # the Hub's form of it needs timm
    processor = DetrImageProcessorPil.from_pretrained("facebook/detr-resnet-50")
    guesses = detr(**processor(picture, return_tensors="pt"))
    (found,) = processor.post_process_object_detection(guesses, 0.9, [picture.size[::-1]])
    boxes = found["boxes"].numpy().clip(0, picture.size * 2)

    resnet = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    processor = ConvNextImageProcessorPil.from_pretrained("microsoft/resnet-50")
    crops = [picture.resize((224, 224), box=box) for box in boxes.tolist()]
    scores, classes = resnet(**processor(crops, do_resize=False, return_tensors="pt")).logits.softmax(1).max(1)
    kinds = [detr.config.id2label[number] for number in found["labels"].tolist()]
    return boxes, kinds, [resnet.config.id2label[number] for number in classes.tolist()], scores.numpy()


def classifier_counts(server):
    """Returns its requests, rows and batches."""
    statistics = server.statistics("classifier")
    requests = statistics["inference_stats"]["success"]["count"] + statistics["inference_stats"]["fail"]["count"]
    return np.array([requests, statistics["inference_count"], statistics["execution_count"]])


def test_more_crops_than_a_batch_holds_give_what_transformers_does(server, repository):
    picture = tiled_photographs()
    boxes, kinds, labels, scores = objects_by_transformers(repository, picture)
    image = tritonclient.grpc.InferInput("IMAGE", [600, 900, 3], "UINT8")
    image.set_data_from_numpy(np.asarray(picture))
    before = classifier_counts(server)

    result = server.client("grpc").infer("objects", [image])

    assert Counter(kinds) >= Counter(cat=3, cup=3, person=3)
    assert (classifier_counts(server) - before).tolist() == [1, len(boxes), 2]
    np.testing.assert_allclose(result.as_numpy("BOXES"), boxes, atol=0.05)
    assert result.as_numpy("KINDS").tolist() == [[kind.encode()] for kind in kinds]
    assert result.as_numpy("LABELS").tolist() == [[label.encode()] for label in labels]
    np.testing.assert_allclose(result.as_numpy("SCORES")[:, 0], scores, atol=0.01)


def test_a_blank_picture_never_reaches_the_classifier(server, tmp_path):
    Image.new("RGB", (300, 200), "white").save(tmp_path / "blank.png")
    before = classifier_counts(server)

    client = run_script(EXAMPLE / "client.py", tmp_path / "blank.png", "--url", server.http_address)

    assert (client.returncode, client.stdout) == (0, "Nothing found\n"), client.stderr
    assert classifier_counts(server).tolist() == before.tolist()


def test_client_prints_what_the_readme_shows(server):
    client = run_script(EXAMPLE / "client.py", PHOTOGRAPHS / "chelsea.png", "--url", server.http_address)

    assert client.returncode == 0, client.stderr
    assert f"chelsea.png\n{client.stdout}```" in (EXAMPLE / "README.md").read_text(), client.stdout
