"""MLflow: a fit's record in a run, and pyfunc models that score without Spark."""
