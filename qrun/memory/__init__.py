"""Aligned allocation, and the cache of transformed constants."""
