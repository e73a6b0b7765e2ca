"""Measure the quality, size and latency of models on the same samples."""
