"""`torch.ops.metasched.attend`: attention for one new token on a GPU, by the kernels of attention.cu.

`store_and_attend` first does what `store` does, in the same launch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from metasched.dispatch.operands import dtype_name
from metasched.hardware import resolve_target
from metasched.integers import ceil_div
from metasched.runtime.artifact import GPU_ALIGNMENT, Artifact, Launch
from metasched.runtime.capture import loading_during_capture
from metasched.runtime.executable import on_device
from metasched.runtime.torch_state import hidden_from_dynamo, stream_getter
from metasched.target import Target

FILE = "torch/inductor/attention.cu"
_INPUTS = ("query", "keys", "values", "mask", "new_key", "new_value", "position", "cosines", "sines")
_ARGUMENTS = (*_INPUTS, "out", "parts")
_WARP, _VECTOR = 32, 8  # a lane loads 8 elements at once, and a key's lanes are in one warp
_THREADS = 512
_MOST_SHARED_HEADS, _MOST_SPLITS = 4, 32
_MOST_SHARED_BYTES = 45 << 10  # a kernel may declare 48 KiB, and the new token takes up to 3
_ONE_PASS = 2**15  # elements of the keys that a block can request at once

_library = torch.library.Library("metasched", "FRAGMENT")
_library.define("attend(Tensor query, Tensor keys, Tensor values, Tensor? mask, float scale) -> Tensor")
_library.define(
    "store_and_attend(Tensor query, Tensor(a!) keys, Tensor(b!) values, Tensor? mask, float scale,"
    " Tensor new_key, Tensor new_value, Tensor position, Tensor? cosines, Tensor? sines) -> Tensor",
    tags=(torch.Tag.flexible_layout,),  # or Inductor would copy Q, K and V out of their one product
)
attend, store_and_attend = torch.ops.metasched.attend.default, torch.ops.metasched.store_and_attend.default
_loaded: dict[tuple[Any, ...], tuple[Callable[..., None], int]] = {}
_target_of = functools.cache(lambda device: resolve_target(str(device)))


def can_attend(dtype: Any, width: int) -> bool:
    return dtype in (torch.float16, torch.bfloat16) and width % _VECTOR == 0 and width <= _WARP * _VECTOR


def can_rotate(width: int) -> bool:
    return width % (2 * _VECTOR) == 0


def store(query: Any, keys: Any, values: Any, *update: Any) -> Any:
    """By PyTorch: rotates the query and the new key, and stores the new token. Returns the query."""
    new_key, new_value, position, cosines, sines = update
    if cosines is not None:
        half = query.shape[-1] // 2
        query, new_key = (
            x * cosines + torch.cat((-x[..., half:], x[..., :half]), -1) * sines for x in (query, new_key)
        )
    keys.index_copy_(2, position, new_key)
    values.index_copy_(2, position, new_value)
    return query


def _tiling(groups: int, heads: int, length: int, width: int, cores: int) -> tuple[int, int]:
    """How many heads share a block, and how many blocks share out their keys. `groups` are the whole batch's.

    Heads share the loads of keys and values only as far as it takes for one wave and one pass to suffice.
    """
    most = min(_MOST_SHARED_HEADS, _MOST_SHARED_BYTES // (_THREADS // _WARP * _part_bytes(width)))
    for shared in (each for each in range(1, most + 1) if heads % each == 0):
        blocks = groups * heads // shared
        splits = 1 if length * width <= _ONE_PASS else max(1, min(cores // blocks, _MOST_SPLITS))
        if blocks <= cores and length * width <= _ONE_PASS * splits:
            break
    return shared, splits


def _part_bytes(width: int) -> int:
    """Those of `Part` in the kernel."""
    return 4 * (width + 2)


def program(tensors: list[Any], scale: float, target: Target) -> tuple[dict[str, object], list[Launch], int]:
    """The macros, the launches and the workspace's bytes for tensors with these sizes and strides."""
    given = dict(zip(_INPUTS, tensors, strict=True))
    query, keys, _, mask = tensors[:4]
    (batch, groups, length, width), heads = keys.shape, query.shape[1] // keys.shape[1]
    shared, splits = _tiling(batch * groups, heads, length, width, target.cores)
    lanes, span = 1 << (width // _VECTOR - 1).bit_length(), ceil_div(length, splits)
    rows = ceil_div(span, _THREADS // lanes)
    # Passes of equal length, in each of which a thread's keys, values and scores fit its 128 registers.
    most = 8 if shared == 1 else 5 if rows <= 5 else 3
    macros: dict[str, object] = {
        "Element": dtype_name(query),
        "Mask": "bool" if mask is None else dtype_name(mask),
        "MASKED": int(mask is not None),
        "STORES": int(given.pop("position") is not None),
        "ROTATES": int(given["cosines"] is not None),
        "SCALE": repr(scale),
        "GROUPS": groups,
        "HEADS": heads,
        "LENGTH": length,
        "WIDTH": width,
        "LANES": lanes,
        "SPAN": span,
        "THREADS": _THREADS,
        "SHARED_HEADS": shared,
        "SPLITS": splits,
        "IN_FLIGHT": ceil_div(rows, ceil_div(rows, most)),
    }
    for name, tensor in given.items():
        for axis, step in zip(("BATCH", "HEAD", "ROW", "COLUMN"), _steps(tensor), strict=True):
            macros[f"{name.upper()}_{axis}"] = f"{step}ll"

    count, dependent = batch * groups * heads, target.sm >= 90

    def launch(kernel: str, arguments: tuple[str, ...], blocks: int, threads: int) -> Launch:
        return Launch(kernel, arguments, (blocks, 1, 1), (threads, 1, 1), 1, 0, dependent)

    launches = [launch("attend", _ARGUMENTS, count // shared * splits, _THREADS)]
    if splits == 1:
        return macros, launches, 0
    launches.append(launch("combine", ("out", "parts"), count, width))
    return macros, launches, count * splits * _part_bytes(width)


def _steps(tensor: Any) -> list[int]:
    """A dimension of extent 1 broadcasts."""
    if tensor is None:
        return [0] * 4
    return [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def _lies_in_vectors(tensor: Any) -> bool:
    *outer, last = _steps(tensor)
    return last == 1 and not (tensor.data_ptr() % GPU_ALIGNMENT or any(step % _VECTOR for step in outer))


def _in_vectors(tensor: Any) -> Any:
    if tensor is None or _lies_in_vectors(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _load(tensors: list[Any], scale: float, target: Target) -> tuple[Callable[..., None], int]:
    from metasched.baselines.cuda_c import compiled
    from metasched.runtime.cuda import CudaExecutable

    macros, launches, workspace_bytes = program(tensors, scale, target)
    binary = compiled([FILE], macros, target.arch)
    with loading_during_capture():
        executable = CudaExecutable(Artifact("attend", "cubin", "", binary, tuple(launches), {}, 0))
    return executable.launcher(_ARGUMENTS), workspace_bytes


def _launch(tensors: list[Any], scale: float) -> Any:
    query = tensors[0]
    layouts = [None if each is None else (each.shape, each.stride(), each.dtype) for each in tensors]
    key, target = (scale, query.device, *layouts), _target_of(query.device)
    with on_device(target):
        run, size = _loaded.get(key) or _loaded.setdefault(key, _load(tensors, scale, target))
        out = query.new_empty(query.shape)
        parts = query.new_empty(size, dtype=torch.int8) if size else None
        addresses = [0 if each is None else each.data_ptr() for each in (*tensors, out, parts)]
        run(stream_getter()(target.index), *addresses)
    return out


def _attend(query: Any, keys: Any, values: Any, mask: Any, scale: float) -> Any:
    return _launch([*map(_in_vectors, (query, keys, values)), mask, *[None] * 5], scale)


def _store_and_attend(query: Any, keys: Any, values: Any, mask: Any, scale: float, *update: Any) -> Any:
    if not (_lies_in_vectors(keys) and _lies_in_vectors(values)):  # a copy would lose the new token
        return _attend(store(query, keys, values, *update), keys, values, mask, scale)
    new_key, new_value, position, cosines, sines = update
    query, new_key, new_value, cosines, sines = map(_in_vectors, (query, new_key, new_value, cosines, sines))
    return _launch([query, keys, values, mask, new_key, new_value, position, cosines, sines], scale)


for _operator, _function in ((attend, _attend), (store_and_attend, _store_and_attend)):
    _library.impl(_operator, hidden_from_dynamo(_function), "CUDA")
    torch.library.register_fake(_operator, lambda query, *_: query.new_empty(query.shape), lib=_library)
