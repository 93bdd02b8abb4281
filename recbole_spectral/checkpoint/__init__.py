"""The versioned checkpoint format, and the trust rules for pickled files."""
