"""Hugging Face language models, with continuous batching. It is a Python model, whose class is in `model`.

Its paths for a GPU have not run on one.
"""
