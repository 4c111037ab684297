"""Runs compiled kernels and the vendor libraries, on addresses and on users' arrays."""
