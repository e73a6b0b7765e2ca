"""Arithmetic, reduction, matrix multiplication, random and signal operators."""
