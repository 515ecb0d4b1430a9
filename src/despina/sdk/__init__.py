"""The sources of libdespina and of its Java binding, and what builds them."""
