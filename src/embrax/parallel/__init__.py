"""Training on many devices and many processes."""
