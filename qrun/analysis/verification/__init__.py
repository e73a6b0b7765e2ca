"""`qrun run` and `qrun verify`: run a model and compare its outputs with expected values."""
