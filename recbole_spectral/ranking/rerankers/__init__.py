"""Rerankers, which select the top-K items from a longer list of candidates."""
