"""What every framework shares: rehearsal, the epoch loop and prediction. No pyspark here."""
