"""PyTorch behind the shared interfaces. Only `stages` and `callback` load without torch."""
