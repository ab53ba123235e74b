"""Where a fit's rows come from: a DataFrame, existing Parquet, or Petastorm's converter."""
