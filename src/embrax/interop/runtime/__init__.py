"""What a converted model needs to run, without PyTorch."""
