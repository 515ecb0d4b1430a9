"""Despina: an inference server for Triton model repositories."""

# Workers import this package inside a model's own environment, so nothing else may be imported here.
__version__ = "0.1.0"
