"""Operators that create, cast, index and rearrange tensors."""
