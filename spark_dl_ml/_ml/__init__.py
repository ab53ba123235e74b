"""The Spark ML surface: Params, the Estimator and Model bases, and persistence."""
