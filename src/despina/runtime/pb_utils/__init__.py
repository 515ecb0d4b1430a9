"""The classes and functions behind `triton_python_backend_utils`. They work without a server, too.

Read `request`, `response` and `tensor` first.
"""
