"""Builds the user's network on the driver, and checks it against the columns and the loss."""
