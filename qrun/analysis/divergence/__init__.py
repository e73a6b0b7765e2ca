"""`qrun locate`: find the first node at which a device dump mismatches, and its cause."""
