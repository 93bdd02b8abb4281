"""Compatibility with the current releases of RecBole's dependencies."""
