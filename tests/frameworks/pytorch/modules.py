"""The modules that the tests serve, and ways to save them."""

import contextlib
import io
import warnings
from typing import Optional

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def quietly():
    """PyTorch warns of TorchScript's end, and of its own internals."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def scripted(module, *examples):
    """Traced, if there are examples."""
    with quietly():
        file = io.BytesIO()
        torch.jit.save(torch.jit.trace(module, examples) if examples else torch.jit.script(module), file)
    return {"model.pt": file.getvalue()}


def export(module, *args, most=8, **kwargs):
    """The first dimension of each tensor is the batch."""
    rows, shapes = torch.export.Dim("rows", max=most), torch.export.ShapesCollection()
    for leaf in torch.utils._pytree.tree_leaves((args, kwargs)):
        if torch.is_tensor(leaf):
            shapes[leaf] = {0: rows}
    with quietly():
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)


def saved(program):
    with quietly():
        torch.export.save(program, file := io.BytesIO())
    return {"model.pt2": file.getvalue()}


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return {"model.pt": file.getvalue()}


class Residual(nn.Module):
    """A block with the in-place operations of a ResNet."""

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True))
        self.head = nn.Linear(3, 5)

    def forward(self, image):
        out = self.block(image)
        out += image
        return self.head(out.mean((2, 3)))


class Detector(nn.Module):
    """One image in; boxes, classes and scores out, as many as there are bright cells."""

    def forward(self, image):
        cells = nn.functional.avg_pool2d(image.float() / 255, 64)
        scores, classes = cells.max(0)
        found = scores > 0.5
        corners = found.nonzero().float() * 64
        return torch.cat([corners, corners + 64], 1), classes[found], scores[found]


class Pair(nn.Module):
    def forward(self, a, b):
        return a - b, a / b


class Keyed(nn.Module):
    def forward(self, given: dict[str, Tensor]):
        return {"sum": given["a"] + given["b"], "difference": given["a"] - given["b"]}


class Defaults(nn.Module):
    def forward(self, a, scale: float = 3.0, b: Optional[Tensor] = None):  # noqa: UP045
        return a * scale if b is None else a * scale + b


class Words(nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words], torch.tensor([[len(word.split(" "))] for word in words])


class Shouter(nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words], torch.tensor([len(word) for word in words])


class Splitter(nn.Module):
    def forward(self, texts: list[str]):
        words: list[str] = []
        for text in texts:
            words.extend(text.split())
        return words


class ListDetector(nn.Module):
    """It has the signature of torchvision's scripted detectors, and finds the pixels that are not zero."""

    def forward(self, images: list[Tensor], targets: Optional[list[dict[str, Tensor]]] = None):  # noqa: UP045
        losses: dict[str, Tensor] = {}
        return losses, [{"boxes": image.nonzero(), "scores": image[image != 0]} for image in images]


class BatchDetector(nn.Module):
    def __init__(self):
        super().__init__()
        self.detector = ListDetector()

    def forward(self, images):
        return self.detector(images.unbind())[1]


class EachDoubled(nn.Module):
    def forward(self, items: list[Tensor]):
        return [2 * item for item in items]


class PositiveRows(nn.Module):
    def forward(self, items: list[Tensor]):
        kept: list[Tensor] = []
        for item in items:
            if bool(item[0] > 0):
                kept += [item]
        return kept


class Ranges(nn.Module):
    """The graph does not show that the lengths of its results depend on values."""

    def forward(self, items: list[Tensor]):
        return [item.long().bincount() for item in items]


class Doubler(nn.Module):
    def forward(self, x):
        return x + x


class InPlace(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, False)[:].mul_(2)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        return self.total[:].add_(x.sum())


class Accumulator(nn.Module):
    def forward(self, x, state, start):
        total = x + state * (1 - start)
        return total * 10, total


class Ragged(nn.Module):
    def forward(self, values, ends):
        sums = values.cumsum(0)[ends.long() - 1]
        return sums.diff(prepend=torch.zeros(1)).unsqueeze(1)


class Lookup(nn.Module):
    def __init__(self, rows=4, width=2):
        super().__init__()
        self.table = nn.Embedding(rows, width)

    def forward(self, ids):
        return self.table(ids).relu_().sum(2)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)

    def forward(self, x, more, *, shift):
        return {"logits": self.layer(x - more["y"]), "rest": [shift + 1, x * 2]}


class Scaled(nn.Module):
    def forward(self, x, times, y):
        return x * times - y


def nested_program(module):
    return export(module, torch.ones(2, 2), {"y": torch.ones(2, 2)}, shift=torch.ones(2, 1, dtype=torch.int64))
