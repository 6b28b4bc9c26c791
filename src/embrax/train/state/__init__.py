"""The train state, its structure, and the packing of its arrays."""
