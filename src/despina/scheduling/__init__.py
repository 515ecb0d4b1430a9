"""Which requests run next. No I/O: the time is always an argument."""
