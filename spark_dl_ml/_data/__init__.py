"""From Arrow rows to NumPy batches: checking, staging, sharding and reading. No pyspark here."""
