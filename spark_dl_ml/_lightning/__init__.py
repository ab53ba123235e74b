"""Lightning as a framework: its own Trainer runs the loop, on our batches and process group."""
