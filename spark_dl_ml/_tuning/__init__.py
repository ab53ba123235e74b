"""Stages that are made of other stages: the search by successive halving, and the ensemble."""
