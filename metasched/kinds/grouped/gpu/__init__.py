"""Checks and the baseline on a GPU. Their CUDA is plain C, and shares no code with the spaces."""
