"""Placement and supervision of worker processes, and the server's end of their channels."""
