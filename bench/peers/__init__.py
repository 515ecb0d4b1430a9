"""Mosec, LitServe and MLServer on `tiny`: optional, and each in an environment of its own."""
