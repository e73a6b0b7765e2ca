"""Build small ONNX models for tests, and run them in qrun."""

import numpy as np
from onnx import helper, numpy_helper

import qrun


def make_model(nodes, feeds, constants, outputs, opset=21, domains=("com.microsoft",)):
    """Return a model whose inputs have the dtypes of `feeds` and accept any shape."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype), None)
        for name, value in feeds.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "test", inputs, results, initializers)
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def make_single_node_model(
    op_type, inputs, *, fed_indices=(0,), outputs=1, domain="", opset=21, **attributes
):
    """Return a model of one node, and its feeds.

    `fed_indices` selects the `inputs` that become graph inputs. The others become initializers, and
    None is an omitted optional input. `outputs` is the number of outputs.
    """
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    values = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    feeds = {name: values.pop(name) for index, name in enumerate(names) if name and index in fed_indices}
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(op_type, names, results, name="node", domain=domain, **attributes)
    return make_model([node], feeds, values, results, opset, [domain] if domain else []), feeds


def run_qrun(model, feeds, backend="native", **options):
    return list(qrun.Session(model, backend=backend, **options).run(feeds).values())


class ModelBuilder:
    def __init__(self):
        self.nodes = []
        self.feeds = {}
        self.constants = {}

    def add_constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value)
        return name

    def add_feed(self, value):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(value)
        return name

    def add_node(self, op_type, *inputs, outputs=1, **attributes):
        """Add a node, and return its first output's name. Each input is a tensor name or a constant value."""
        name = f"{op_type}{len(self.nodes)}"
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        results = [name, *(f"{name}.{index}" for index in range(1, outputs))]
        self.nodes.append(helper.make_node(op_type, names, results, name=name, **attributes))
        return name

    def build_model(self, *outputs, opset=21):
        domains = sorted({node.domain for node in self.nodes} - {""})
        return make_model(self.nodes, self.feeds, self.constants, outputs, opset, domains)
