"""A rank's data loader: it reads a shard, shuffles it and makes batches. No Spark here."""
