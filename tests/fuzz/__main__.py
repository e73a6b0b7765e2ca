"""Entry point of `python -m tests.fuzz`. It sets the environment before any library reads it."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from tests.fuzz.cli import main

sys.exit(main())
