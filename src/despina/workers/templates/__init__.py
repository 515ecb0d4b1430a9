"""The server's side of templates, from which workers are forked so that they start quickly and share memory.

Start with `template`. `pool` keeps one for each backend in use, and `shared_weights` makes one of an initialized model.
"""
