"""A worker's machine and processes: its rank, GPUs, addresses and memory. No Spark here."""
