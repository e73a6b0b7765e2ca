"""The tensor compiler: it traces NumPy kernels into an IR, schedules it and generates machine code."""
