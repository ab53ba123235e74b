"""A row's way from Arrow to NumPy: columns, checks, statistics and sharding. No Spark here."""
