"""Plain Python constructs over TVM's IR builder, so that a kernel is written as ordinary functions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script import tirx as script
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from metasched.runtime.artifact import ROWS

Expr = Any  # a TIR expression, or a Python int that stands for one

WARP = 32


def cast(value: Expr, dtype: str) -> Expr:
    return tirx.const(value, dtype) if isinstance(value, int | float) else value.astype(dtype)


def u32(value: Expr) -> Expr:
    return cast(value, "uint32")


def i32(value: Expr) -> Expr:
    return cast(value, "int32")


def ptx(instruction: str, *operands: Expr) -> None:
    """Emits one PTX instruction. Its results come first among the operands."""
    T.evaluate(script.ptx[instruction](*operands))


def ptx_value(instruction: str, dtype: str, *operands: Expr) -> Expr:
    result = registers("result", 1, dtype)[0]
    ptx(instruction, result, *operands)
    return result


def registers(name: str, count: int, dtype: str) -> Any:
    """An array that stays in registers as long as every index is known after unrolling."""
    return IRBuilder.name(name, T.alloc_buffer((count,), dtype, scope="local", layout=None))


def assign(element: Expr, value: Expr) -> None:
    """Stores into `element`, which is `array[index]` or what `variable` returned."""
    T.buffer_store(element.source, cast(value, str(element.ty.dtype)), list(element.indices))


def variable(name: str, value: Expr, dtype: str | None = None) -> Expr:
    """Evaluates `value` here and now. The result reads the variable wherever it is used."""
    element = registers(name, 1, dtype or ("int32" if isinstance(value, int) else str(value.ty.dtype)))[0]
    assign(element, value)
    return element


def all_of(*conditions: Expr) -> Expr:
    """Leaves out the conditions that are true before the kernel runs."""
    open_questions = [tirx.convert(condition) for condition in conditions if condition is not True]
    return tirx.all(*open_questions) if open_questions else True


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    if condition is True:
        yield
    else:
        with T.If(condition), T.Then():
            yield


@contextmanager
def one_lane() -> Iterator[None]:
    """Elects one lane of a full warp, always the same. The compiler then knows that operands are uniform."""
    with when(script.cuda.elect_sync() != u32(0)):
        yield


def either(condition: Expr, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    with T.If(condition):
        with T.Then():
            then()
        with T.Else():
            otherwise()


@contextmanager
def loop(name: str, count: Expr) -> Iterator[Expr]:
    with T.serial(count, unroll=False) as index:
        yield IRBuilder.name(name, index)


@contextmanager
def cpu_loop(count: Expr, kind: Any = T.serial) -> Iterator[Expr]:
    """With a 64-bit index. `kind` may also be parallel, unrolled or vectorised."""
    with kind(cast(0, "int64"), cast(count, "int64")) as index:
        yield index


@contextmanager
def unrolled(name: str, count: int) -> Iterator[Expr]:
    """A loop that NVRTC unrolls, which compiles far sooner than one that TVM has unrolled."""
    with T.serial(count, unroll=True) as index:
        yield IRBuilder.name(name, index)


@contextmanager
def strided(name: str, first: Expr, stop: Expr, step: int) -> Iterator[Expr]:
    index = variable(name, first)
    with T.While(index < stop):
        yield index
        assign(index, index + step)


def sync_warp() -> None:
    ptx("bar.warp.sync", u32(0xFFFFFFFF))


def sync_block() -> None:
    ptx("bar.sync", u32(0))


def sync_cluster(ordering: str = "release") -> None:
    """A barrier for the whole cluster. `relaxed` publishes no writes, which saves a slow fence."""
    sync_warp()  # the aligned forms need the whole warp at once
    ptx(f"barrier.cluster.arrive.{ordering}.aligned")
    ptx("barrier.cluster.wait.acquire.aligned")


def await_previous_kernel(pdl: int) -> None:
    """Programmatic dependent launch. Nothing before this may read or write global memory.

    With 1, the next kernel may set up once this one runs; with 2, even while this one waits.
    """
    if pdl == 2:
        ptx("griddepcontrol.launch_dependents")
    if pdl:
        ptx("griddepcontrol.wait")
    if pdl == 1:
        ptx("griddepcontrol.launch_dependents")


@dataclass(frozen=True)
class Grid:
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    blocks_per_sm: int = 1
    dependent: bool = False


@dataclass(frozen=True)
class Thread:
    """A thread's arguments and its place in the grid."""

    addresses: dict[str, Expr]  # uint64, of every buffer and tensor map
    block: Expr
    index: Expr
    warp: Expr
    lane: Expr
    shared: Expr  # uint32 address of the block's shared memory, a multiple of 1024

    def rows(self, most: int) -> Expr:
        """The call's M if the kernel takes it at run time, and otherwise `most`."""
        return i32(self.addresses[ROWS]) if ROWS in self.addresses else most


def build_kernel(
    grid: Grid, buffers: Sequence[str], tensor_maps: Sequence[str], body: Callable[[Thread], None]
) -> Any:
    with IRBuilder() as builder, T.prim_func():
        addresses = {name: T.arg(name, tirx.Var(name, "uint64")) for name in buffers}
        maps = {name: T.arg(name, T.TensorMap()) for name in tensor_maps}
        if grid.dependent:
            T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        T.device_entry()
        with T.attr({"tirx.launch_bounds_min_blocks_per_sm": grid.blocks_per_sm}):
            if grid.cluster > 1:
                T.cta_id_in_cluster([grid.cluster])
            block, index = T.cta_id([grid.blocks]), T.thread_id([grid.threads])
            addresses |= {name: script.address_of(found) for name, found in maps.items()}
            # The shuffle tells the compiler that the value is the same in every lane.
            warp = variable("warp", script.tvm_warp_shuffle(0xFFFFFFFF, index // WARP, 0, WARP, WARP))
            body(Thread(addresses, block, index, warp, index % WARP, _shared_memory(grid.shared_bytes)))
    return builder.get()


def _shared_memory(byte_count: int) -> Expr:
    if not byte_count:
        return None
    memory = IRBuilder.name("smem", T.alloc_buffer([0], "uint8", scope="shared.dyn"))
    size = tirx.IntImm("int64", byte_count)
    T.add_to_parent(tirx.AttrStmt(0, "tirx.dyn_smem_bytes", size, tirx.Evaluate(0)))
    return variable("shared", script.cuda.cvta_generic_to_shared(memory.data))
