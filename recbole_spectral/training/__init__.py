"""Fitting without RecBole, mini-batch training on triples, and calibration."""
