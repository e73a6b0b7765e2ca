"""`qrun compare`: find the quantizers that cost a model its accuracy.

`qdq` expands the quantized model to QDQ form and lists its quantizers. Without them it is the dequantized
model, which `alignment` matches with the float model to recover the original weights and activations. `sweep`
then runs the dequantized model with one quantizer enabled at a time.
"""
