"""Model repositories on disk: layout, configs and their validation."""
