"""Runs a libtriton_NAME.so, a backend that was compiled against Triton's Backend API.

Start at `backend`, which calls the library's life cycle, and `instance`, which runs its batches. The functions that it
calls in turn are in sdk/c/backend: `build` compiles them, `library` loads them, and `server` answers their questions.
"""
