"""What tells users why a config will not load, or a model is slow. Each is a client of a server or of a repository."""
