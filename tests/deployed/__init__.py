"""Tests on other kinds of Spark than local mode. Each file needs a process of its own."""
