"""The stages' Params: each one's name, documentation, check and default.

`make docs` writes docs/reference/params.md from them.
"""
