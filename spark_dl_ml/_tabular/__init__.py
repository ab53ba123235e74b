"""The stages that fit a raw table in one line, as thin ones over `TorchEstimator`."""
