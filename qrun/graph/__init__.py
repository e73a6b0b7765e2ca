"""The immutable graph IR, with its analyses and its editor."""
