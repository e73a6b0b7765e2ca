"""Build TFLite models, and run them in LiteRT."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

RESOLVERS = {
    "tflite": OpResolverType.BUILTIN_REF,
    "tflite-ruy": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
}
TENSOR_TYPE_NAMES = {"float32": "FLOAT32", "int8": "INT8", "int32": "INT32"}


def make_table(table_name, **fields):
    table = getattr(schema, f"{table_name}T")()
    vars(table).update(fields)
    return table


class TfliteBuilder:
    """Tensors are identified by their indices."""

    def __init__(self):
        self.tensors = []
        self.buffers = [make_table("Buffer")]
        self.operators = []
        self.operator_codes = []

    def add_tensor(self, array, scales=None, zero_point=0, axis=0, *, is_constant=False):
        """Add a tensor with the dtype and shape of `array`, and with its values if `is_constant`."""
        tensor = make_table("Tensor", shape=list(array.shape), name=f"t{len(self.tensors)}", buffer=0)
        tensor.type = getattr(schema.TensorType, TENSOR_TYPE_NAMES[array.dtype.name])
        if scales is not None:
            scales = np.ravel(scales).tolist()
            zero_points = [int(zero_point)] * len(scales)
            tensor.quantization = make_table(
                "QuantizationParameters", scale=scales, zeroPoint=zero_points, quantizedDimension=axis
            )
        if is_constant:
            tensor.buffer = len(self.buffers)
            self.buffers.append(make_table("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_operator(self, operator, options, inputs, output):
        """`options` is None, or the name of an options table and its fields."""
        node = make_table("Operator", opcodeIndex=len(self.operators), inputs=list(inputs), outputs=[output])
        if options:
            node.builtinOptionsType = getattr(schema.BuiltinOptions, options[0])
            node.builtinOptions = make_table(options[0], **options[1])
        opcode = getattr(schema.BuiltinOperator, operator)
        self.operators.append(node)
        self.operator_codes.append(
            make_table("OperatorCode", builtinCode=opcode, deprecatedBuiltinCode=opcode, version=1)
        )

    def run_model(self, arithmetic, feeds, outputs):
        """Return the tensors `outputs`, computed with the LiteRT kernels that `arithmetic` emulates."""
        subgraph = make_table(
            "SubGraph", tensors=self.tensors, inputs=list(feeds), outputs=outputs, operators=self.operators
        )
        model = make_table(
            "Model", version=3, operatorCodes=self.operator_codes, subgraphs=[subgraph], buffers=self.buffers
        )
        builder = flatbuffers.Builder(0)
        builder.Finish(model.Pack(builder), b"TFL3")
        interpreter = Interpreter(
            model_content=bytes(builder.Output()), experimental_op_resolver_type=RESOLVERS[arithmetic]
        )
        interpreter.allocate_tensors()
        for index, array in feeds.items():
            interpreter.set_tensor(index, np.ascontiguousarray(array))
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]


def run_litert(arithmetic, operator, options, operands, output, input_count=1):
    """Return the result of one TFLite `operator`.

    `output` and each of `operands` are (array, scales, zero point, quantized axis). The first `input_count`
    operands are model inputs, and the others are constants.
    """
    builder = TfliteBuilder()
    inputs = [
        builder.add_tensor(*operand, is_constant=index >= input_count)
        for index, operand in enumerate(operands)
    ]
    output_index = builder.add_tensor(*output)
    builder.add_operator(operator, options, inputs, output_index)
    feeds = {index: operands[index][0] for index in range(input_count)}
    return builder.run_model(arithmetic, feeds, [output_index])[0]
