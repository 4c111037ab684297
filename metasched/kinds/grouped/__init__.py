"""`GroupedMatmul` and `Experts`. Both multiply runs of sorted rows, each run by its own matrix."""
