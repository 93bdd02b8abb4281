"""Graph convolution models with r-AdjNorm normalization."""
