"""Forms for NVIDIA GPUs."""
