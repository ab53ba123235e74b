"""What only scoring asks of PyTorch."""
