"""Weight packing for the generated microkernels."""
