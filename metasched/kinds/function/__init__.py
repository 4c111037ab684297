"""TIR functions as workloads: how they are read, compiled and checked."""
