"""Training under Lightning's Trainer."""
