"""Forms that any platform can run."""
