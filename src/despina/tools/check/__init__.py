"""Finds the faults of a repository with the server's own code, and goes on where the server would stop."""
