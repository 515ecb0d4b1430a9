"""Print the folder that holds Keras's ResNet-50 as a SavedModel, exporting it if it is not there yet."""

import hashlib
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path


def exported_resnet() -> Path:
    """Returns the cache folder with model.savedmodel. Its name hashes the exporting code, so it is never stale."""
    recipe = hashlib.sha256(Path(__file__).read_bytes() + version("keras").encode())
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "despina")
    folder = root / f"keras-resnet-50-{recipe.hexdigest()[:12]}"
    if not folder.is_dir():
        print(f"Exporting ResNet into {folder}", file=sys.stderr)
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            _export(Path(scratch, "staged", "model.savedmodel"))
            if not folder.is_dir():  # another run may have finished first
                Path(scratch, "staged").rename(folder)
    return folder


def _export(folder: Path) -> None:
    """Exports the network with random weights, which take as long as trained ones and need no download."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras  # takes seconds

    keras.utils.set_random_seed(0)
    image = keras.Input((224, 224, 3), dtype="uint8", name="IMAGE")
    # Without the softmax, the answers for different images differ by more than the comparison's tolerance.
    resnet = keras.applications.ResNet50(weights=None, classifier_activation=None)
    keras.Model(image, resnet(keras.layers.Rescaling(1 / 255)(image))).export(str(folder), verbose=False)


if __name__ == "__main__":
    print(exported_resnet())
