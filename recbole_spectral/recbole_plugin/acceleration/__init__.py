"""Patches that make RecBole faster without changing its results."""
