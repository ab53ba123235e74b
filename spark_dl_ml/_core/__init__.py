"""The terms that all phases share, and the interface that a framework implements."""
