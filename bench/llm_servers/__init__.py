"""A language model on Despina against the same on llama.cpp's server, or on Despina's last release."""
