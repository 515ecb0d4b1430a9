"""`despina analyze`: searches for the best configs of some models, on servers that it starts.

`analysis` is the way in. `plan`, `space`, `search`, `ladder`, `duel` and `conclusion` decide, and do no I/O. `lab`
measures, with `staging`, `server`, `monitor` and `traffic`. `store` keeps the `records`; `summary` and `report` show
the `answer`.
"""
