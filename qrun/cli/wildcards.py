"""Expand wildcards in file arguments, which cmd.exe and PowerShell pass on unexpanded."""

import glob
import os
from collections.abc import Iterable, Mapping

# Only these parameters list files. Others, such as --nodes, have wildcards that match names in the model.
_PATH_LIST_PARAMETERS = ("inputs", "expect", "directories", "models")


def expand_path_arguments(arguments: Mapping[str, object]) -> dict[str, object]:
    """Return a command's `arguments`, keyed by parameter name, with wildcards expanded in lists of paths."""
    expanded = dict(arguments)
    for name in _PATH_LIST_PARAMETERS:
        if isinstance(patterns := arguments.get(name), list):
            expanded[name] = _expand_patterns(patterns)
    return expanded


def _expand_patterns(patterns: Iterable[str]) -> list[str]:
    """Replace each pattern by its sorted matches. An existing path or an unmatched pattern is kept."""
    paths = []
    for pattern in patterns:
        # As in cmd.exe, only * and ? are wildcards: brackets are common in file names.
        matches = [] if os.path.lexists(pattern) else glob.glob(pattern.replace("[", "[[]"))
        paths += sorted(matches) or [pattern]
    return paths
