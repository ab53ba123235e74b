"""Scoring within a task or a pyfunc model: Arrow batches in, output columns out. No Spark here."""
