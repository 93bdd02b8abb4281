"""Metrics, the evaluation protocol, results and significance tests."""
