"""JIT compilation with llvmlite: typed vectors, instruction sets, the code cache and the thread pool."""
