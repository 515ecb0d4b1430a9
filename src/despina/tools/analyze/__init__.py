"""`despina analyze`: searches for the best configs of some models, on servers that it starts.

`run` holds the order of the work. `space`, `search`, `ladder`, `duel` and `conclusion` decide, and do no I/O. `lab`
measures, with `staging`, `server`, `monitor` and `traffic`. `store` keeps the `records`, and `report` shows them.
"""
