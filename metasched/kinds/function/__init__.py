"""TIR functions as workloads: how they are read, checked, timed and called."""
