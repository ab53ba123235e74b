"""The stages' Params."""
