"""Check each node of the NumPy backend against unoptimized ONNX Runtime, given the same node inputs."""

import copy
import functools

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import qrun
from tests.fuzz.case import build_model, list_consumed_names
from tests.fuzz.results import Finding, describe_difference, run_session
from tests.fuzz.tensors import EMPTY_RUN, F16, F64, I8, I16, I32, QONNX_DOMAIN, SUB_BYTE_DTYPES, U8
from tests.support.ort_oracle import match_weight_signedness

ORACLE_SUFFIX = "/ort"
# ONNX Runtime has no QONNX operators, so it runs this definition of Quant for 2 or more bits.
QUANT_FUNCTION = """
<domain: "{domain}", opset_import: ["": {opset}]>
Quant <signed, narrow> (x, scale, zero_point, bit_width) => (y) {{
    signed_int = Constant <value_int: int = @signed> ()
    narrow_int = Constant <value_int: int = @narrow> ()
    is_signed = Cast <to = 9> (signed_int)
    excluded = Cast <to = 1> (narrow_int)
    zero = Constant <value_float = 0.0> ()
    one = Constant <value_float = 1.0> ()
    two = Constant <value_float = 2.0> ()
    level_count = Pow (two, bit_width)
    half = Div (level_count, two)
    signed_minimum = Sub (excluded, half)
    unsigned_end = Sub (level_count, excluded)
    minimum = Where (is_signed, signed_minimum, zero)
    end = Where (is_signed, half, unsigned_end)
    maximum = Sub (end, one)
    scaled = Div (x, scale)
    shifted = Add (scaled, zero_point)
    clipped = Clip (shifted, minimum, maximum)
    quantized = Round (clipped)
    centered = Sub (quantized, zero_point)
    y = Mul (centered, scale)
}}
"""


def create_oracle(model):
    """Return a function from feeds to the outputs of `model`, or to None if ONNX Runtime rejects them."""

    @functools.cache
    def create_session():
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.add_session_config_entry("session.x64quantprecision", "1")
        definition = QUANT_FUNCTION.format(domain=QONNX_DOMAIN, opset=model.opset_import[0].version)
        extended_model = match_weight_signedness(model, {}, op_types=["ConvInteger"])
        extended_model.functions.append(onnx.parser.parse_function(definition))
        return onnxruntime.InferenceSession(extended_model.SerializeToString(), options)

    def run_oracle(feeds):
        try:
            return create_session().run(None, feeds)
        except Exception:  # The exceptions of ONNX Runtime have no narrower common base class.
            return None

    return run_oracle


def disconnect_nodes(nodes):
    """Return copies of `nodes` with renamed outputs, so that every node reads graph inputs only."""
    copies = copy.deepcopy(nodes)
    for node in copies:
        node.output[:] = [name + ORACLE_SUFFIX for name in node.output]
    return copies


def is_comparable(node, operands, output_dtype):
    if not all(np.isfinite(x).all() for x in operands) or get_magnitude(operands) > 1e6:
        return False
    if node.op_type == "Cast":  # Out-of-range values are unspecified.
        return not (operands[0].dtype.kind == "f" and output_dtype in (U8, I8, I16))
    if node.op_type == "Loop":  # A last-bit difference in one iteration can change a comparison in the next.
        return all(inner.op_type != "Where" for inner in node.attribute[0].g.node)
    if node.op_type == "If":  # So can the last bit of Tanh, which ONNX Runtime does not round correctly.
        branches = ({inner.op_type for inner in attribute.g.node} for attribute in node.attribute)
        return not any(op_types >= {"Tanh", "Where"} for op_types in branches)
    if node.op_type in ("ReduceMean", "GlobalAveragePool"):  # The mean of an empty tensor is unspecified.
        return operands[0].size > 0
    return True


def get_magnitude(arrays):
    return max((np.abs(x.astype(F64)).max(initial=0) for x in arrays if x.dtype.kind == "f"), default=0)


def compute_tolerance(node, operands, expected, arithmetic):
    if expected.dtype.kind != "f":  # With "exact", a lowered group may differ by 1 LSB.
        return int(node.op_type == "QuantizeLinear" and arithmetic == "exact")
    ratio = {"MatMulNBits": 0.05, "If": 0.05, "Loop": 0.05}.get(node.op_type, 1e-4)
    if expected.dtype == F16 or node.op_type.startswith("Reduce"):
        ratio = 2e-3
    return ratio * max(1, get_magnitude([*operands, expected[np.isfinite(expected)]]))


def compare_node(node, values, oracle_values, arithmetic):
    """Yield a message for each output of `node` that differs between `values` and `oracle_values`."""
    operands = [values[name] for name in list_consumed_names(node) if name in values]
    if not is_comparable(node, operands, values[node.output[0]].dtype):
        return
    for name in node.output:
        if name.startswith("unused"):  # The scan output of a Loop without iterations has no specified shape.
            continue
        expected = oracle_values[name]
        if node.op_type == "MatMulInteger":  # Without VNNI, unoptimized ONNX Runtime saturates at 16 bits.
            a, b, a_zero_point, b_zero_point = (x.astype(I32) for x in operands)
            expected = (a - a_zero_point) @ (b - b_zero_point)
        tolerance = compute_tolerance(node, operands, expected, arithmetic)
        if message := describe_difference(values[name], expected, tolerance):
            yield f"{name} of {[list(x.shape) for x in operands]}: {message}"


def check_oracle(case):
    """Yield findings and counter names."""
    model = case.build_model()
    arithmetic = "exact" if case.options["arithmetic"] == "exact" else "literal"
    session = qrun.Session(model, "numpy", arithmetic=arithmetic)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in case.initializers}
    tensor_names = [
        name for node in case.nodes if node.op_type != "SequenceConstruct" for name in node.output
    ]
    nodes = [node for node in case.nodes if "Sequence" not in node.op_type]
    run_model = create_oracle(model)
    run_nodes = None
    for run_index, feeds in enumerate(case.feed_sets):
        values = run_session(session, feeds, tensor_names)
        if not isinstance(values, dict):
            # ONNX Runtime accepts some invalid shapes if a tensor is empty.
            if run_index != EMPTY_RUN and run_model(feeds) is not None:
                yield Finding("rejected by qrun only", f"run {run_index}: {values.cause}")
            continue
        for name, value in session.run(feeds).items():
            if message := describe_difference((values | feeds)[name], value):
                yield Finding("intermediates change an output", f"run {run_index}: {name}: {message}")
        values |= feeds
        if any(node.op_type == "GRU" and not len(values[node.input[0]]) for node in nodes):
            yield "oracle_rejections"  # ONNX Runtime aborts the process on a GRU with an empty sequence.
            continue
        # ONNX Runtime exchanges no sub-byte arrays with NumPy, so their producers stay connected.
        sub_byte_nodes = [node for node in nodes if values[node.output[0]].dtype in SUB_BYTE_DTYPES]
        compared_nodes = [node for node in nodes if node not in sub_byte_nodes]
        output_names = [name for node in compared_nodes for name in node.output]
        oracle_feeds = {name: x for name, x in values.items() if x.dtype not in SUB_BYTE_DTYPES}
        if run_nodes is None:
            oracle_names = [name + ORACLE_SUFFIX for name in output_names]
            oracle_nodes = sub_byte_nodes + disconnect_nodes(compared_nodes)
            run_nodes = create_oracle(
                build_model(oracle_nodes, case.initializers, oracle_feeds, oracle_names)
            )
        if (results := run_nodes(oracle_feeds)) is None:  # It has no kernel for these types or sizes.
            yield "oracle_rejections"
            continue
        yield "oracle_runs"
        oracle_values = dict(zip(output_names, results, strict=True))
        for node in compared_nodes:
            for message in compare_node(node, constants | values, oracle_values, arithmetic):
                yield Finding(f"{node.op_type} differs from ONNX Runtime", f"run {run_index}: {message}")
