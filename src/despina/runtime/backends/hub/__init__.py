"""Hugging Face models of every task that the `llm` backend serves. Its paths for a GPU have not run on one.

Start with `model`, the backend's entry point. It asks `detection` for the model's task, and hands over to that task's
class. Text generation is in the package `llm`, with the options and the downloads that all tasks share.
"""
