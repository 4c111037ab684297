"""Parts for sm_80 and later: `cp.async` loads, and main loops on `mma.sync` or the CUDA cores."""
