"""A network in any framework: its inputs, its heads and its files."""
