"""Determine whether a dump covers enough of a model to support the verdict that it matches."""

from collections.abc import Mapping, Sequence

from qrun.analysis.divergence.dump_files import Dump
from qrun.analysis.divergence.replay import Replay
from qrun.analysis.metrics import count_nan_matches
from qrun.errors import InputError

_MAX_LISTED_NAMES = 3


def list_uncompared_outputs(replay: Replay) -> list[str]:
    """Return the model outputs for which the dump has no comparable file."""
    compared = {*replay.dump_tensors, *replay.tensor_by_dumped_name}
    return list(
        dict.fromkeys(info.name for info in replay.original_graph.outputs if info.name not in compared)
    )


def raise_if_output_is_unmatched(dump: Dump, uncompared_outputs: Sequence[str]) -> None:
    """Raise `InputError` if a file that was not compared may hold one of `uncompared_outputs`."""
    if dump.unmatched and uncompared_outputs:
        raise InputError(
            f"the dump has tensor files that were not compared ({format_names(dump.unmatched)}), and no "
            f"file was compared with the model output {format_names(list(map(repr, uncompared_outputs)))}.",
            "Pair each file with its tensor using --map FILE, or remove it from the dump. "
            "Only tensors in .bin, .raw, .npy, .npz and .pb files can be compared.",
        )


def count_dump_nan_matches(replay: Replay, layouts: Mapping[int, bool]) -> int:
    """Return the number of elements that are NaN in both the dump and the model's result."""
    return sum(
        count_nan_matches(dump_tensors[0].to_model_layout(layouts), replay.golden[name])
        for name, dump_tensors in replay.dump_tensors.items()
        if name in replay.golden
    )


def format_names(names: Sequence[str]) -> str:
    """Join the first few `names` with commas."""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
