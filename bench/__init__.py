"""Despina against the real Triton, side by side on one machine. Run `python -m bench --help`."""
