"""A DataFrame's schema: looking up the Params' columns, their types, and selecting them."""
