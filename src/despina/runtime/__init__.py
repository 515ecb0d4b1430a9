"""All that runs inside a worker. Imports only the standard library, NumPy and core."""
