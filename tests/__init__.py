import recbole_spectral  # noqa: F401  (before any test module imports RecBole)
