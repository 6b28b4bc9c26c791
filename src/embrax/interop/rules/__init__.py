"""What each PyTorch operator does in JAX. Importing a family fills the table."""
