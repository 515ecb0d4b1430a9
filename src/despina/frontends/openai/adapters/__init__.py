"""Serves the OpenAI routes from Triton's vLLM and TensorRT-LLM models, and from others without the input `messages`.

Read `completions` first. It gives such a model the inputs that it declares, and returns the outputs that a model of
the `llm` backend would have given.
"""
