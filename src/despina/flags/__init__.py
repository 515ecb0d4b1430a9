"""The settings of a server, as flags. The command line and the in-process APIs both spell them so."""
