class BenchError(Exception):
    """The figures can't be had or can't be trusted, so the run ends without any."""
