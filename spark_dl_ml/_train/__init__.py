"""Training on a rank: its main function, the epoch loop and checkpoints. No Spark here."""
