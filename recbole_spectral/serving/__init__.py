"""Recommendations by raw ID from a fitted model, without its dataset or RecBole."""
