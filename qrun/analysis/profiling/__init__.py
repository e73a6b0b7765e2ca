"""`qrun profile`: the time, arithmetic and memory of each node."""
