"""A transform on the driver: the output columns, and the UDF that computes them."""
