"""Top-K recommendations from scores."""
