"""Rows for a server with many models: their memory, their start, loading on demand, and traffic to all of them.

Start at `rows`.
"""
