"""Input samples, from files or generated at random."""
