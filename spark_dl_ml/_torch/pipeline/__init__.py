"""Cuts a network into the stages of a pipeline, without a change to its code."""
