"""From what users pass as `db=` to kernels that can be called."""
