"""Symbolic arithmetic against Python's integers."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from qrun.compiler.ir.symbolic_shapes import ShapeEnv, sym_max

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, "max"]
EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-3, 9),
    lambda operands: st.tuples(st.sampled_from(OPERATIONS), operands, operands),
    max_leaves=8,
)
SIZES = st.fixed_dictionaries({"a": st.integers(1, 12), "b": st.integers(1, 12)})


def evaluate_expression(expression, variables, maximum):
    if not isinstance(expression, tuple):
        return variables.get(expression, expression)
    operation, *operands = expression
    values = [evaluate_expression(operand, variables, maximum) for operand in operands]
    return (maximum if operation == "max" else operation)(*values)


def uses_guard(expression):
    return isinstance(expression, tuple) and (expression[0] is min or any(map(uses_guard, expression[1:])))


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(EXPRESSIONS, SIZES, SIZES)
def test_a_replay_gives_the_right_value_or_fails_a_guard(expression, traced_sizes, new_sizes):
    try:
        evaluate_expression(expression, traced_sizes, max)
        expected = evaluate_expression(expression, new_sizes, max)
    except ZeroDivisionError:
        return
    shape_env = ShapeEnv()
    symbols = {name: shape_env.create_symbol(size) for name, size in traced_sizes.items()}
    result_slot = shape_env.get_slot(evaluate_expression(expression, symbols, sym_max))
    slots = shape_env.evaluate_slots([(symbols[name].slot, size) for name, size in new_sizes.items()])
    if slots is None:
        assert uses_guard(expression) and new_sizes != traced_sizes
    else:
        assert slots[result_slot] == expected


def test_using_a_symbol_as_an_index_fixes_its_value():
    shape_env = ShapeEnv()
    size = shape_env.create_symbol(3)
    assert list(range(size)) == [0, 1, 2]
    assert shape_env.evaluate_slots([(size.slot, 3)]) is not None
    assert shape_env.evaluate_slots([(size.slot, 4)]) is None
