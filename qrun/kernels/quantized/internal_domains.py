"""The domains of the operators that lowering creates. Passes import these without the operators' kernels."""

LOWERED_LAYER_DOMAIN = "qrun.layer"
WIDE_ACCUMULATOR_DOMAIN = "qrun.qdq"
