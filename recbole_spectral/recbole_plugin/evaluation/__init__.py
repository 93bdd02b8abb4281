"""Compute recommendations and metrics for a RecBole loader."""
