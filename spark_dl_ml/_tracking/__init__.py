"""Plots, MLflow's runs, and MLflow's pyfunc models. Nothing here needs Spark."""
