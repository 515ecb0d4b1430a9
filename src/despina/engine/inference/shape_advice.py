"""What to tell a model's author about an output whose shape is not the config's."""

from collections.abc import Sequence

from despina.core.signature import TensorSignature, fits


def shape_fix(shape: Sequence[int], declared: TensorSignature, batches: bool) -> str:
    """Returns a sentence on how to make the config and the `shape` that the model returned agree."""
    dims, expected = list(declared.client_shape[batches:]), list(declared.model_shape)
    has_reshape = declared.model_shape != declared.client_shape

    def change_config(sizes: Sequence[int]) -> str:
        new = _dims_for(sizes, dims) if sizes else [1]
        changes = ["remove its reshape"] * has_reshape + [f"set dims: {new}"] * (new != dims)
        return " and ".join(changes + ["add reshape { shape: [] }"] * (not sizes))

    if not shape or (0 in shape and len(shape) < len(expected)):  # as np.array([]), when nothing was found
        return f"Return it with the shape {expected}" + ", where -1 is any size" * (-1 in expected)
    if not batches or len(shape) > max(len(dims), len(expected) - 1):
        return f"In config.pbtxt, {change_config(shape[batches:])}"
    # Either the batch dimension is missing, or one of the others.
    otherwise = "return it with the batch dimension first"
    if not fits((1, *shape), expected):
        otherwise += f", and {change_config(shape)}"
    return f"If its first dimension is the batch, {change_config(shape[1:])}; otherwise {otherwise}"


def _dims_for(sizes: Sequence[int], dims: Sequence[int]) -> list[int]:
    """Returns dims that `sizes` fit. One response cannot show that a size is fixed, so only the config's own stay."""
    aligned = [*[-1] * len(sizes), *dims][-len(sizes) :]
    return [size if size == declared else -1 for size, declared in zip(sizes, aligned, strict=True)]
