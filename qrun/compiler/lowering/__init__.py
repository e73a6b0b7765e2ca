"""Lowering from NumPy calls and `numerics` primitives to the trace IR."""
