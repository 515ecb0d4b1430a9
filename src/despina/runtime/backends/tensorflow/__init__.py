"""The TensorFlow backend. Start with `backend`.

`model_file` reads a SavedModel or a GraphDef, `tensors` finds its inputs and outputs, `session` runs it, and `options`
reads parameters. `nodes` unfolds the graph's functions, for `batch_rows` and `variables` to look into.
"""
