"""Print the folder that holds T5's ONNX graphs and tokenizer, converting the model if it is not there yet."""

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def converted_t5() -> Path:
    # Named after the code that fills it, so that an edit never meets stale graphs.
    recipe = hashlib.sha256(b"".join((HERE / name).read_bytes() for name in ("convert.py", "graphs.py")))
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "despina")
    folder = root / f"t5-small-{recipe.hexdigest()[:12]}"
    if not folder.is_dir():
        print(f"Converting T5 into {folder}", file=sys.stderr)
        from convert import convert  # PyTorch takes seconds to import

        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch, contextlib.redirect_stdout(sys.stderr):
            staged = Path(scratch, folder.name)
            staged.mkdir()
            convert(staged)
            if not folder.is_dir():  # another run may have finished first
                staged.rename(folder)
    return folder


if __name__ == "__main__":
    print(converted_t5())
