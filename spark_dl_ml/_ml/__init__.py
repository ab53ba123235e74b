"""The Spark ML stages that each framework extends, their saving and loading, and `run`."""
