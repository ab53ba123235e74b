"""A fit on the driver. `fit.py` has its phases in order, and the other modules serve it."""
