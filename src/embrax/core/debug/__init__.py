"""Looking inside a model: what it holds, what each layer costs, and where a NaN comes from."""
