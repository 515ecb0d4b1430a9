"""The command line: flags in, calls out."""
