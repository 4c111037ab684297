"""Grouped products and layers of experts on sm_80 and later: with `mma.sync`, and on the CUDA cores."""
