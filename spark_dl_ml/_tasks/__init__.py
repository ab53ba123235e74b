"""The stages for a task, which only set up the general estimator or Model."""
