"""What only training asks of PyTorch."""
