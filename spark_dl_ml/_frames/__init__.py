"""From a DataFrame's columns to rows that ranks can read."""
