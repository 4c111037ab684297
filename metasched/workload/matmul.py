"""The matmul workload: its checks, its operands and its canonical description."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from metasched.digests import digest
from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.workload.base import Workload
from metasched.workload.dtypes import DTYPES, PRECISIONS, DType, dtype_of
from metasched.workload.epilogue import ACCUMULATE, TENSOR_SCALES, Step, parse_steps
from metasched.workload.fusions import checked_fusions, fusion_operands
from metasched.workload.gradients import matmul_gradients
from metasched.workload.operand import ROWS, Operand, OperandRole
from metasched.workload.quantized import checked_quantization, quantized_operands

LAYOUTS = ("nn", "nt", "tn", "tt")
# Tile coordinates are 32-bit, and the last tile may reach past the edge.
MAX_EXTENT = 2**31 - 2**16
# TMA strides have 40 bits.
MAX_OPERAND_BYTES = 2**40 - 1


@dataclass(frozen=True, repr=False)
class Matmul(Workload):
    """`C[M,N] = epilogue(A[M,K] @ B[K,N])`, row-major, or `C += ...` with `accumulate`.

    `layout` has a letter for A, then B; `t` means stored transposed. `lda`, `ldb` and `ldc` are the
    elements between stored rows, and `stride_*` those between the matrices of a batch; None is dense.
    With `min_m`, a kernel takes any M from there to `m` at run time, and is timed at `m`.
    `weights` names the format of a packed B, and `scaling` says what shares a scale in an fp8 product.
    With both, a 16-bit A is rounded to fp8 on the way in.
    With `invariant`, a row's bits depend neither on M nor on the other rows, whichever kernel wins.
    `gate` names an activation: the product becomes `gate(A @ B) * (A @ up)`, where `up` is stored as B is.
    `norm` is the epsilon of an RMSNorm of A's rows, whose weights are the operand `norm`.
    `constant` promises that no running kernel writes the weights, so they may be read before it ends.
    Arguments are normalised, so that equal computations compare equal.
    """

    kind: ClassVar[str] = "matmul"

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: Any = "float32"
    out_dtype: Any = None
    layout: str = "nn"
    epilogue: str | Sequence[str] = ()
    _: KW_ONLY
    precision: str | None = None
    accumulate: bool = False
    lda: int | None = None
    ldb: int | None = None
    ldc: int | None = None
    stride_a: int | None = None
    stride_b: int | None = None
    stride_c: int | None = None
    min_m: int | None = None
    weights: str | None = None
    scaling: str | None = "tensor"
    invariant: bool = False
    gate: str | None = None
    norm: float | None = None
    constant: bool = False

    def __post_init__(self) -> None:
        for name in ("m", "n", "k", "batch"):
            self._set(name, whole_number(name, getattr(self, name), most=MAX_EXTENT))
        if str(self.layout).strip().lower() not in LAYOUTS:
            raise InputError(f"unknown layout {self.layout!r}; use one of {', '.join(LAYOUTS)}")
        self._set("layout", self.layout.strip().lower())
        for name in ("accumulate", "invariant", "constant"):
            if getattr(self, name) not in (False, True):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}")
            self._set(name, bool(getattr(self, name)))
        self._set("epilogue", tuple(map(str, parse_steps(self.epilogue))))
        self._normalise_types()
        for name, value in zip(("weights", "scaling"), checked_quantization(self), strict=True):
            self._set(name, value)
        for name, fused in zip(("gate", "norm"), checked_fusions(self), strict=True):
            self._set(name, fused)
        for name in "abc":
            self._normalise_strides(name)
        self._check_memory_layout()
        self._normalise_range()

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _normalise_types(self) -> None:
        source = dtype_of(self.dtype)
        out = dtype_of(source.default_out_name if self.out_dtype is None else self.out_dtype)
        self._set("dtype", source.name)
        self._set("out_dtype", out.name)
        if out.scaled or (source.is_float and not out.is_float):
            raise InputError(
                f"{source.name} inputs cannot give {out.name}; try out_dtype {source.default_out_name}"
            )
        for step in self.steps:
            if not out.is_float and not step.exact:
                raise InputError(f"epilogue step {step} needs a floating-point out_dtype, not {out.name}")
        precision = str(self.precision or "strict").strip().lower()
        if precision != "strict" and precision not in PRECISIONS:
            raise InputError(f"unknown precision {self.precision!r}; use strict or {', '.join(PRECISIONS)}")
        if precision != "strict" and PRECISIONS[precision].name != source.name:
            raise InputError(f"precision {precision} is for {PRECISIONS[precision].name}, not {source.name}")
        self._set("precision", None if precision == "strict" else precision)

    def _normalise_strides(self, name: str) -> None:
        pitch, stride = getattr(self, f"ld{name}"), getattr(self, f"stride_{name}")
        if pitch is None and stride is None:
            return
        rows, columns = self._stored_shape(name)
        # A step between fewer than two things means nothing, and libraries report anything for it.
        pitch = columns if pitch is None or rows == 1 else whole_number(f"ld{name}", pitch, least=columns)
        dense = rows * pitch
        stride = dense if stride is None or self.batch == 1 else whole_number(f"stride_{name}", stride, 0)
        self._set(f"ld{name}", None if pitch == columns else pitch)
        self._set(f"stride_{name}", None if stride == dense else stride)

    def _check_memory_layout(self) -> None:
        # Listing thousands of stored workloads need not lay out the operands of each.
        if (
            not self._given_strides()
            and 8 * self.batch * max(self.m, self.n, self.k) ** 2 <= MAX_OPERAND_BYTES
        ):
            return
        if self.operands["c"].overlaps_itself:
            raise InputError(f"stride_c={self.stride_c} makes the outputs of the batch overlap; raise it")
        for operand in self.operands.values():
            if operand.span_bytes > MAX_OPERAND_BYTES:
                raise InputError(
                    f"operand {operand.name} would span {operand.span_bytes / 2**40:.3g} TiB; "
                    "the limit is 1 TiB"
                )

    def _normalise_range(self) -> None:
        least = self.m if self.min_m is None else whole_number("the least M", self.min_m, most=self.m)
        self._set("min_m", None if least == self.m else least)
        if self.min_m and (self.batch > 1 or self.transposed("a")):
            raise InputError("a range of M needs batch 1 and layout nn or nt, where no stride depends on M")
        if self.invariant and (self.batch > 1 or self.transposed("a")):
            raise InputError("invariant is for rows times one matrix; it needs batch 1 and layout nn or nt")

    def at(self, m: int) -> Self:
        """The same product with this one M."""
        return replace(self, m=m, min_m=None)

    @property
    def rows(self) -> range:
        return range(self.min_m or self.m, self.m + 1)

    def with_rows(self, least: int, most: int) -> Self:
        return replace(self, min_m=least, m=most)

    def gradients(self) -> tuple[Self, Self]:
        return matmul_gradients(self)

    @property
    def run_time_extents(self) -> dict[str, range]:
        return {ROWS: range(self.min_m, self.m + 1)} if self.min_m else {}

    def with_extents(self, values: Mapping[str, int]) -> Self:
        return self.at(values[ROWS]) if self.min_m else self

    @property
    def special_cases(self) -> tuple[Self, ...]:
        """One row needs no tile, and decoding spends most of its time there."""
        return (self.at(1),) if self.min_m == 1 else ()

    def is_part_of(self, other: Workload) -> bool:
        return isinstance(other, Matmul) and all(
            other.covers(self.at(m)) for m in (self.min_m or self.m, self.m)
        )

    def covers(self, other: "Matmul") -> bool:
        """Whether a kernel for this workload computes `other`, which has one M."""
        return (self.min_m or self.m) <= other.m <= self.m and self.at(other.m) == other

    @property
    def shape_text(self) -> str:
        """As `parse_sizes` reads it."""
        return f"{f'{self.min_m}..' if self.min_m else ''}{self.m}x{self.n}x{self.k}"

    def _stored_shape(self, name: str) -> tuple[int, int]:
        rows, columns = {"a": (self.m, self.k), "b": (self.k, self.n), "c": (self.m, self.n)}[name]
        return (columns, rows) if self.transposed(name) else (rows, columns)

    def transposed(self, name: str) -> bool:
        return name != "c" and self.layout[name != "a"] == "t"

    def k_contiguous(self, name: str) -> bool:
        """Whether the stored rows of input `name` run along K."""
        return self.transposed(name) == (name != "a")

    @property
    def in_type(self) -> DType:
        return DTYPES[self.dtype]

    @property
    def out_type(self) -> DType:
        return DTYPES[self.out_dtype]

    @property
    def product_type(self) -> DType:
        """The type in which the inputs may be multiplied."""
        return PRECISIONS[self.precision] if self.precision else self.in_type

    @property
    def accumulator(self) -> DType:
        return self.in_type.accumulator

    @property
    def epilogue_type(self) -> DType:
        """The type in which the steps are computed."""
        wide = self.out_type.accumulator
        if not self.accumulator.is_float and wide.is_float:
            return wide
        return wide if wide.size > self.accumulator.size else self.accumulator

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """All that happens between the sum and the store."""
        scales = TENSOR_SCALES if self.in_type.scaled and self.scaling != "block" else ()
        return (*scales, *parse_steps(self.epilogue), *([ACCUMULATE] if self.accumulate else []))

    @cached_property
    def operands(self) -> dict[str, Operand]:
        """`a`, `b`, `c`, then those of the fusions and of the epilogue: the order of a kernel's arguments."""
        rank, run_time_rows = 3 if self.batch > 1 else 2, ROWS if self.min_m else None
        result = OperandRole.IN_PLACE if self.accumulate else OperandRole.OUTPUT
        details: dict[str, dict[str, Any]] = {
            "a": {"transposed": self.transposed("a"), "run_time_rows": run_time_rows},
            "b": {"transposed": self.transposed("b")},
            "c": {"role": result, "passed_by": "out", "alias": "out", "run_time_rows": run_time_rows},
        }
        found = {}
        for name in "abc":
            rows, columns = self._stored_shape(name)
            pitch = getattr(self, f"ld{name}") or columns
            stride = getattr(self, f"stride_{name}")
            stride = rows * pitch if stride is None else stride
            dtype = self.out_type if name == "c" else self.in_type
            found[name] = Operand(
                name, dtype, self.batch, rows, columns, pitch, stride, rank, **details[name]
            )
        found |= quantized_operands(self)
        found |= fusion_operands(self, found)
        forms: dict[str, dict[str, Any]] = {
            "scalar": {"dtype": DTYPES["float32"], "shape": (), "role": OperandRole.SCALE},
            "row": {"dtype": self.out_type, "shape": (self.n,)},
            "matrix": {"dtype": self.out_type, "shape": found["c"].shape, "run_time_rows": run_time_rows},
        }
        for step in self.steps:
            if step.operand and step.op.operand and step.operand not in found:
                found[step.operand] = Operand.dense(
                    step.operand, **forms[step.op.operand], passed_by="keyword"
                )
        return found

    @property
    def quantized(self) -> bool:
        return bool(self._quantization())

    @property
    def rounds_activations(self) -> bool:
        """Whether a kernel rounds A to fp8, with scales of its own, before it multiplies."""
        return bool(self.weights) and self.scaling != "tensor"

    @property
    def fusions(self) -> tuple[str, ...]:
        return tuple(name for name in ("norm", "gate") if getattr(self, name))

    @property
    def weight_names(self) -> tuple[str, ...]:
        """The operands by which A is multiplied."""
        return ("b", "up") if self.gate else ("b",)

    def _quantization(self) -> dict[str, str]:
        given = {"weights": self.weights, "scaling": self.scaling}
        return {name: value for name, value in given.items() if value not in (None, "tensor")}

    @property
    def epilogue_operands(self) -> list[Operand]:
        """What the steps read; C is among them when accumulating."""
        return [self.operands[step.operand] for step in self.steps if step.operand]

    @property
    def is_ragged(self) -> bool:
        """Whether some rows do not start on the 16 bytes that vector loads and TMA need."""
        return not all(self.operands[name].rows_aligned(16) for name in "abc")

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k * len(self.weight_names)

    @property
    def bytes_moved(self) -> int:
        reread = self.operands["c"].data_bytes if self.accumulate else 0
        return sum(operand.data_bytes for operand in self.operands.values()) + reread

    @property
    def rough_bytes(self) -> int:
        inputs = (self.m + self.n * len(self.weight_names)) * self.k * self.in_type.size
        return self.batch * (inputs + self.m * self.n * self.out_type.size)

    @property
    def name(self) -> str:
        """An identifier such as `matmul_nt_bf16_4096x4096x4096`; kernel names start with it."""
        words = ["matmul", self.layout, self.product_type.short]
        if self.out_dtype != self.in_type.default_out_name:
            words += ["to", self.out_type.short]
        words += [name[0] + value.replace(":", "") for name, value in self._quantization().items()]
        words += [f"b{self.batch}"] * (self.batch > 1) + [self.shape_text.replace("..", "to")]
        words += ["norm"] * bool(self.norm) + [f"{self.gate}_gate"] * bool(self.gate)
        words += [step.op.name for step in parse_steps(self.epilogue)] + ["acc"] * self.accumulate
        words += ["invariant"] * self.invariant + ["constant"] * self.constant
        return "_".join(words + ["strided"] * bool(self._given_strides()))

    @property
    def symbol(self) -> str:
        """The name leaves out strides, epsilon and the epilogue's arguments, so a hash stands in."""
        if self._given_strides() or self.norm or any(step.arguments for step in self.steps):
            return f"{self.name}_{digest(self.describe(defaults=False))[:12]}"
        return self.name

    def bytes_to_check(self, on_gpu: bool) -> int:
        """Two cases of operands with their references; the CPU's are computed through float64 copies."""
        if self.min_m:
            return 3 * self.at(self.m).bytes_to_check(on_gpu)  # it is checked at three values of M
        stored = 2 * sum(operand.span_bytes for operand in self.operands.values())
        outputs, weights = self.batch * self.m * self.n, self.n * self.k * len(self.weight_names)
        if on_gpu:
            stored += 8 * weights * bool(self.weights)  # decoded for the reference and the baseline
            return stored - self.operands["c"].span_bytes + 2 * outputs * self.epilogue_type.size
        inputs = self.batch * (self.m * self.k + weights)
        return stored + outputs * (4 * self.out_type.size + 32) + 16 * inputs

    def distance(self, other: Workload) -> float:
        """Doublings of the sizes, and differences in kind."""
        if not isinstance(other, Matmul):
            return math.inf
        sizes = sum(
            abs(math.log2(getattr(self, name) / getattr(other, name))) for name in ("m", "n", "k", "batch")
        )
        unlike = 8 * (self.product_type.size != other.product_type.size) + (self.layout != other.layout)
        unlike += 8 * (self._quantization() != other._quantization()) + (bool(self.gate) != bool(other.gate))
        return float(sizes + unlike + 0.5 * (self.epilogue != other.epilogue) + 0.1 * (self != other))

    def _given_strides(self) -> dict[str, int]:
        names = ("lda", "ldb", "ldc", "stride_a", "stride_b", "stride_c")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def __str__(self) -> str:
        words = [self.shape_text, self.product_type.short, self.layout]
        if self.out_dtype != self.in_type.default_out_name:
            words[1] += f"->{self.out_type.short}"
        words += [f"batch={self.batch}"] * (self.batch > 1) + ["+".join(self.epilogue)]
        words += [f"{name}={getattr(self, name)}" for name in self.fusions]
        words += [name for name in ("accumulate", "invariant", "constant") if getattr(self, name)]
        words += [f"{name}={value}" for name, value in (self._quantization() | self._given_strides()).items()]
        return " ".join(filter(None, words))

    def __repr__(self) -> str:
        given = self.describe(defaults=False)
        return f"Matmul({', '.join(f'{name}={value!r}' for name, value in given.items() if name != 'kind')})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_description, (self.describe(),)  # cached steps hold lambdas

    def describe(self, defaults: bool = True) -> dict[str, Any]:
        """Plain data. Without `defaults` it is the database's key, which later fields leave unchanged."""
        found: dict[str, Any] = {"kind": self.kind}
        for field in fields(self):
            value = getattr(self, field.name)
            if defaults or value != field.default:
                found[field.name] = list(value) if isinstance(value, tuple) else value
        return found

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self:
        arguments = {name: value for name, value in description.items() if name != "kind"}
        unknown = arguments.keys() - {field.name for field in fields(cls)}
        if description.get("kind", cls.kind) != cls.kind or unknown:
            raise InputError(f"this release cannot read the workload {dict(description)}; upgrade metasched")
        return cls(**arguments)
