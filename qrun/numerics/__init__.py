"""The single definition of every rounding rule, elementary function and summation order."""
