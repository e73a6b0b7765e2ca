"""Operator patterns. Each `add_*(builder, x)` appends nodes that read tensor `x` and returns their result.

A pattern raises PreconditionError if it does not apply to `x`.
"""
