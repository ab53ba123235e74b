"""The stages' Params: each one's name, documentation, check and default."""
