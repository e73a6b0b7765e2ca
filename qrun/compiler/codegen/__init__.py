"""LLVM IR generation: one loop nest for each kind of launch.

Each kind has a `plan_*` function, which returns a `Launch`, and an `emit_*` function, which generates code.
They communicate through an argument record: a named tuple that is generic in `Int` and `Pointer`.

- While planning, `Int` is `IntLike` and `Pointer` is `Address`: sizes, strides and buffer locations.
- While emitting, both are `Vector`, the default: the machine values that the function loads at run time.

Every other field of a record, such as a dataclass, a dtype, a bool or None, is a compile-time constant and
part of the code cache key.
"""
