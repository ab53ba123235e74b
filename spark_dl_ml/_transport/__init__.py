"""How rows and weights reach the ranks: through a shared store, or else through Spark."""
