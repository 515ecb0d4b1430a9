"""`despina check`: finds a repository's faults with the server's own code, and goes on where the server would stop.

Read `repository` first. It reads each model (`checked_model`), opens its files (`model_files`), and then checks
ensembles (`cross_model`) and what the configs ask of the server (`server_features`).
"""
