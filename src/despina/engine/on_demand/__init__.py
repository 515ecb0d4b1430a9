"""--model-control-mode=on-demand: the first request loads a model, and the least recently used make room for it.

Start at `loads`, where requests wait as `waiters`, and `failures` keeps a failed load from being tried by each of them.
`room` makes room and unloads, by the figures that `ledger` keeps and `meter` reads. `templates` knows
which warm templates a load needs.
"""
