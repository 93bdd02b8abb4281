"""Interactions, ID maps and their statistics. This package imports neither torch nor RecBole."""
