"""Convolution, pooling, normalization, activation and recurrent operators."""
