"""Select the loop nest of a contraction."""

from collections.abc import Sequence

import numpy as np

from qrun.compiler.codegen.depthwise import plan_depthwise
from qrun.compiler.codegen.gemm_planning import plan_gemm
from qrun.compiler.codegen.launch import Launch, LaunchSpec
from qrun.compiler.codegen.winograd import plan_winograd
from qrun.compiler.ir.contractions import Depthwise, Gemm, Winograd
from qrun.compiler.ir.layout import Layout
from qrun.compiler.ir.ops import Operation
from qrun.jit.isa import Isa


def plan_contraction_launches(
    isa: Isa, spec: LaunchSpec, operation: Operation, operands: Sequence[Layout], dtypes: Sequence[np.dtype]
) -> list[Launch]:
    """Return the launches that compute `operation` on `operands` of `dtypes`, with `spec` as its epilogue."""
    match operation:
        case Gemm():
            return plan_gemm(isa, spec, operation, operands, dtypes)
        case Depthwise():
            return [plan_depthwise(isa, spec, operation, operands, dtypes)]
        case Winograd():
            return [plan_winograd(isa, spec, operation, operands, dtypes)]
    raise TypeError(f"{operation} is not a contraction")
