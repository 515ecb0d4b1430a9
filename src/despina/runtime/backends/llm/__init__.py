"""Hugging Face language models, with continuous batching. Its paths for a GPU have not run on one.

Start with `model`, a decoupled Python model. `loading` loads the model, `requests` turns a request into a
`Generation`, and `engine` runs steps: `scheduler` picks the tokens, a runner runs them, and `sampling` draws.
`weights` picks the runner: that of `openvino` for quantized weights, or else `fused`, `batched` or `runner`'s own.
"""
