"""Readers of logs and ID files, and writers of output files. This package imports no torch."""
