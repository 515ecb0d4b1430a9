"""Running on a platform: what its environment means, and Ray Serve."""
