"""What happens during a forward pass: keys, buffer updates, transforms and captured outputs."""
