"""A fit on the driver. No Model imports this."""
