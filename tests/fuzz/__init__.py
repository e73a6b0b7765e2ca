"""Differential fuzzer: seeded random graphs, each run on a sequence of input shapes."""
