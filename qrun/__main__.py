"""`python -m qrun`."""

import sys

from qrun.cli import run_as_program

if __name__ == "__main__":
    sys.exit(run_as_program())
