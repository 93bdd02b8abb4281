"""Patches for bugs in RecBole. docs/recbole.md lists them."""
