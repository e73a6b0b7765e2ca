"""`qrun vectors`: export the operands, accumulators and outputs of each quantized layer."""
