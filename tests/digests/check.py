"""Compare the outputs of the models in families.py with the stored digests, on both backends.

    python -m tests.digests.check [FAMILY...]             needs neither pytest nor onnxruntime
    python -m tests.digests.check --update [FAMILY...]    after a deliberate change of the arithmetic

The digests are qrun's own results. They show that the bits are the same everywhere, not that they are right.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

import numpy as np

import qrun
from qrun.jit.isa import select_isa
from tests.digests.families import FAMILIES, build_family

DIGESTS_PATH = Path(__file__).with_name("digests.json")


def compute_digest(value):
    """Return a hash of the dtype, shape and bits of `value`. All NaNs hash equally."""
    is_nan = value != value
    bits = np.where(is_nan, np.zeros((), value.dtype), value).tobytes() + is_nan.tobytes()
    return hashlib.sha256(f"{value.dtype}{value.shape}".encode() + bits).hexdigest()[:16]


def compute_family_digests(family, backend):
    model, feeds = build_family(family)
    return {
        name: compute_digest(value) for name, value in qrun.Session(model, backend=backend).run(feeds).items()
    }


def find_mismatched_outputs(family, backend):
    """Return the names of the outputs whose digests differ from the stored ones."""
    expected = json.loads(DIGESTS_PATH.read_text()).get(family, {})
    actual = compute_family_digests(family, backend)
    return [name for name in {**expected, **actual} if expected.get(name) != actual.get(name)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=" ".join(FAMILIES))
    parser.add_argument("--update", action="store_true")
    arguments = parser.parse_args()
    if arguments.update:
        digests = json.loads(DIGESTS_PATH.read_text()) | {
            name: compute_family_digests(name, "numpy") for name in arguments.families
        }
        DIGESTS_PATH.write_text(json.dumps({name: digests[name] for name in FAMILIES}, indent=1) + "\n")
    failure_count = 0
    for family in arguments.families:
        for backend in ("numpy", "native"):
            if mismatched := find_mismatched_outputs(family, backend):
                failure_count += 1
                print(f"{family} on {backend} differs in {', '.join(mismatched)}", flush=True)
    print(f"{select_isa().name}: {failure_count} of {2 * len(arguments.families)} runs differ")
    return bool(failure_count)


if __name__ == "__main__":
    sys.exit(main())
