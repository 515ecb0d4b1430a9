"""The one inference path, and the life of each model."""
