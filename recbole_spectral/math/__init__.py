"""Sparse and dense products, the SVD, graph propagation, filters and losses."""
