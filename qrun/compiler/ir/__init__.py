"""The trace IR: operations, traced tensors, memory layouts and symbolic shapes."""
