"""The driver's dealings with Spark: slots, jobs, the barrier stage, failures and progress."""
