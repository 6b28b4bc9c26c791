"""Real-size models in bfloat16. `python -m benchmarks.gpu --help` lists the options."""
