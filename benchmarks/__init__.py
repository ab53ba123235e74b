"""`make bench` runs these. Each ratio compares two things measured in the same run."""
