"""Running work on Spark: slots, tasks, ranks, their devices, and their line to the driver."""
