"""One decoder for every model that keeps a cache."""
