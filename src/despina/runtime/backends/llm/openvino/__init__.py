"""Runs quantized models of Llama's family on a CPU, with OpenVINO's kernels behind Despina's scheduler.

`checkpoint` and `gguf_reader` each describe a model as a `decoder.Decoder`. `graph` builds it, `compiling`
compiles it, and `runner` runs it.
"""
