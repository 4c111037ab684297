"""Calls every kernel of the exported folder in argv[1] as a user would, from its manifest alone."""

import ctypes
import json
import sys
from pathlib import Path

import numpy as np

sys.modules["metasched"] = sys.modules["tvm"] = sys.modules["tvm_ffi"] = None  # importing them now fails


def filled(parameter, random):
    shape, strides, dtype = parameter["shape"], parameter["strides"], np.dtype(parameter["dtype"])
    memory = random.integers(-2, 3, 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))
    return np.ndarray(shape, dtype, memory.astype(dtype), strides=[step * dtype.itemsize for step in strides])


def call(function, kernel, arrays, m, on_gpu, shift=0):
    values = {name: array.ctypes.data for name, array in arrays.items()}
    if on_gpu:
        import torch

        copies = {name: torch.from_numpy(array.base).cuda() for name, array in arrays.items()}
        copies["workspace"] = torch.empty(kernel["workspace_bytes"], dtype=torch.int8, device="cuda")
        values = {name: copy.data_ptr() for name, copy in copies.items()} | {"stream": 0}
    values |= {"m": m, "a": values["a"] + shift}
    status = function(*(ctypes.c_void_p(values[each["name"]]) for each in kernel["parameters"]))
    if on_gpu:
        arrays["c"].base[...] = copies["c"].cpu().numpy()
    return status


folder = Path(sys.argv[1])
manifest = json.loads((folder / "manifest.json").read_text())
library, on_gpu = ctypes.CDLL(str(folder / manifest["library"])), manifest["target"]["kind"] == "cuda"
for kernel in manifest["kernels"]:
    function, workload, random = (
        getattr(library, kernel["symbol"]),
        kernel["workload"],
        np.random.default_rng(0),
    )
    for m in {workload["m"], workload["min_m"] or workload["m"]}:
        arrays = {each["name"]: filled(each, random) for each in kernel["parameters"] if "dtype" in each}
        a, b = (
            arrays[n].mT if t == "t" else arrays[n] for n, t in zip("ab", workload["layout"], strict=True)
        )
        expected = arrays["c"].copy()
        expected[..., :m, :] = (a.astype(float) @ b + arrays.get("bias", 0))[..., :m, :]
        assert call(function, kernel, arrays, m, on_gpu) == 0
        np.testing.assert_array_equal(arrays["c"], expected)
    assert call(function, kernel, arrays, m, on_gpu, shift=1) == -1
    assert not workload["min_m"] or call(function, kernel, arrays, workload["m"] + 1, on_gpu) == -1
    print(kernel["symbol"])
