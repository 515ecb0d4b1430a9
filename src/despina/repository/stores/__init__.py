"""Model repositories in object stores. A store's SDK is imported only when a repository needs it."""
