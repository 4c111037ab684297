"""Between TVM's PrimFunc and our plain `Function`."""

import functools
import math
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from metasched.errors import InputError, summary
from metasched.kinds.function.accesses import Access, Body, Unsupported, find_all
from metasched.kinds.function.ir_json import canonical_json, private_copy
from metasched.version import check_tvm
from metasched.workload.function import ELEMENT_BYTES, Function, Parameter, Use


def only_function(value: Any) -> tuple[Any, str | None]:
    """The PrimFunc, and its name if it has a telling one."""
    names = []
    if isinstance(value, tvm.IRModule):
        names = [str(name.name_hint) for name in value.get_global_vars()]
        if len(names) != 1:
            raise InputError(
                f"the module holds {len(names)} functions ({', '.join(sorted(names)[:8]) or 'none'}); "
                "pass one PrimFunc at a time, as module[name]"
            )
        value = value[names[0]]
    if not isinstance(value, tirx.PrimFunc):
        raise InputError("this is not a TIR PrimFunc; lower a Relax function with LegalizeOps, and pass each")
    # Not the module's name for it, so that a function is one workload in a module and out of it.
    symbol = value.attrs.get("global_symbol")
    return value, None if symbol in (None, "main") else str(symbol)


def wrap(value: Any) -> Function:
    check_tvm()
    function, name = only_function(value)
    blocks = [str(block.name_hint) for block in find_all(function.body, s_tir.SBlock)]
    # "compute" is what a tensor expression is called by default.
    telling = [block for block in blocks if not block.startswith(("root", "compute"))]
    label = name or (telling or blocks or ["main"])[-1 if telling else 0]
    try:
        parameters, body = _parameters(function)
        if not isinstance(function.body, s_tir.SBlockRealize) or len(blocks) < 2:
            raise Unsupported("has no block to schedule; put its computation in T.sblock")
    except Unsupported as reason:
        raise InputError(f"the function {label} {reason}") from None
    # Other attributes, such as Relax's, do not change what it computes.
    attributes = tvm.ir.make_node("ir.DictAttrs", **{"s_tir": True, "tirx.noalias": True})
    plain = tirx.PrimFunc(function.params, function.body, attrs=attributes)
    operations = max(int(s_tir.analysis.estimate_tir_flops(tvm.IRModule({"main": plain}))), 0)
    return Function(label, parameters, operations or body.stores_run, tvm.__version__, canonical_json(plain))


def _parameters(function: Any) -> tuple[tuple[Parameter, ...], Body]:
    signature = [_dtype_and_shape(variable) for variable in function.params]
    body = Body(function)
    parameters = tuple(
        Parameter(str(variable.name), dtype, shape or (), _use(body, variable, shape))
        for variable, (dtype, shape) in zip(function.params, signature, strict=True)
    )
    if not any(parameter.written for parameter in parameters):
        raise Unsupported("writes to none of its parameters; give it an output buffer")
    return parameters, body


def _dtype_and_shape(variable: Any) -> tuple[str, tuple[int, ...] | None]:
    kind, name = variable.ty, variable.name
    if not isinstance(kind, tirx.BufferType | tvm.ir.PrimType):
        raise Unsupported(f"takes {name} as a bare pointer; declare it as a T.Buffer")
    if (
        dtype := str(variable.dtype if isinstance(kind, tirx.BufferType) else kind.dtype)
    ) not in ELEMENT_BYTES:
        raise Unsupported(f"takes {name} as {dtype}; use one of {', '.join(ELEMENT_BYTES)}")
    if isinstance(kind, tvm.ir.PrimType):
        return dtype, None
    if not all(isinstance(extent, tirx.IntImm) for extent in variable.shape):
        extents = ", ".join(
            str(getattr(extent, "value", getattr(extent, "name", extent))) for extent in kind.shape
        )
        raise Unsupported(f"is dynamic: {name} has the shape ({extents}); fix it with PrimFunc.specialize")
    shape = tuple(int(extent.value) for extent in variable.shape)
    if min(shape, default=1) < 1:
        raise Unsupported(f"has no elements in {name}, so there is nothing to tune")
    # An offset that the caller may choose is 0 here.
    offset = variable.elem_offset.value if isinstance(variable.elem_offset, tirx.IntImm) else 0
    strides = [getattr(stride, "value", None) for stride in variable.strides]
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if offset or strides not in ([], dense) or variable.scope() != "global":
        raise Unsupported(f"gives {name} strides, an offset or a scope; declare it as a plain buffer")
    return dtype, shape


def _use(body: Body, variable: Any, shape: tuple[int, ...] | None) -> Use:
    if shape is None:
        return Use.SCALAR
    stores: list[Access] = []
    reads_what_it_held = False
    for access in body.of(variable):
        if access.is_store:
            stores.append(access)
        elif not any(_same_element(store, access) or _filled_before(store, access, body) for store in stores):
            reads_what_it_held = True
    return Use.INPUT if not stores else Use.IN_PLACE if reads_what_it_held else Use.OUTPUT


def _same_element(store: Access, load: Access) -> bool:
    conditions = load.conditions[: len(store.conditions)]
    pair = [*store.indices, *store.conditions], [*load.indices, *conditions]
    return bool(tvm_ffi.structural_equal(*pair))


def _filled_before(store: Access, load: Access, body: Body) -> bool:
    """Whether the store's loops write every element, and end before the load."""
    ended = set(store.indices).isdisjoint(load.loops)
    return ended and not store.conditions and body.visits_all(store.buffer, store.indices)


@functools.lru_cache(maxsize=16)
def prim_func(workload: Function) -> Any:
    """TVM reads the JSON as data, and the function may call nothing but pure intrinsics."""
    if workload.tvm_version != tvm.__version__:
        raise InputError(
            f"{workload} was stored by TVM {workload.tvm_version}, whose IR {tvm.__version__} cannot read; "
            "tune the function again"
        )
    try:
        function = tvm.ir.load_json(workload.ir)
        parameters, _ = _parameters(function)
    except Exception as error:  # damaged IR can raise anything
        raise InputError(f"the stored IR of {workload} cannot be used: {summary(error, 200)}") from error
    if [(p.dtype, p.shape) for p in parameters] != [(p.dtype, p.shape) for p in workload.parameters]:
        raise InputError(f"the stored IR of {workload} has other parameters; tune the function again")
    return function


def function_module(workload: Function) -> Any:
    """The caller's own copy."""
    return private_copy(tvm.IRModule({"main": prim_func(workload).with_attr("global_symbol", "main")}))
