"""Makes a repository's entry for a model, with a config that has been tried."""
