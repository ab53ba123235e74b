"""Files: paths and URLs, a fit's store, staged Parquet, and existing data sets. No Spark here."""
