"""The parts from which kernels are put together. Each emits TIR into the function being built."""
