"""Task inference and the quality metrics that `eval`, `compare` and `repair` share."""
