"""The learned encoding of a raw table: `EncodeTable`, and how it is learned."""
