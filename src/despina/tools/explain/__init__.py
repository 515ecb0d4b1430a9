"""Asks a server where its time goes, and prints the answer."""
