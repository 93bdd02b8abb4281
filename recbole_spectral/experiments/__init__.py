"""The Python functions behind the commands that run, compare and tune models."""
