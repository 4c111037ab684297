"""What `GroupedMatmul` and `Experts` share: rows that are sent to groups, each with its own weights."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import MISSING, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from metasched.digests import digest
from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.workload.base import Workload
from metasched.workload.dtypes import DTYPES, DType, dtype_of
from metasched.workload.formats import TILE_ROWS, Packing, format_of
from metasched.workload.matmul import MAX_EXTENT, MAX_OPERAND_BYTES
from metasched.workload.operand import ROWS, Operand
from metasched.workload.quantized import ROUNDED_WITH, SCALE_BLOCK, SCALINGS
from metasched.workload.routing import UNIFORM, chances, checked_routing

FLOATS = ("float32", "bfloat16", "float16")
MAX_GROUPS = 2**16


class Product(NamedTuple):
    """Every group multiplies its rows by one [n,k] matrix of this operand."""

    operand: str
    n: int
    k: int


class Routed(Workload):
    """Subclasses are frozen dataclasses."""

    package = "grouped"
    sizes: ClassVar[tuple[str, ...]]  # the fields that must be given; the first counts the rows
    layouts: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[tuple[str, ...]] = FLOATS
    __dataclass_fields__: ClassVar[dict[str, Any]]

    dtype: Any
    layout: str
    weights: str | None
    scaling: str | None
    routing: Any

    @property
    @abstractmethod
    def group_count(self) -> int: ...

    @property
    @abstractmethod
    def fan_out(self) -> int:
        """The groups that each row goes to."""

    @property
    @abstractmethod
    def products(self) -> tuple[Product, ...]: ...

    @abstractmethod
    def _words(self) -> list[str]:
        """Its own options, where they are not the defaults."""

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _normalise(self) -> None:
        most, least = self.sizes[0], f"min_{self.sizes[0]}"
        if isinstance(rows := getattr(self, most), range):
            if not rows or rows.step != 1 or getattr(self, least) is not None:
                raise InputError(f"a range of {most} runs upwards in steps of 1, and takes no {least}")
            self._set(least, rows[0])
            self._set(most, rows[-1])
        for name in self.sizes:
            self._set(name, whole_number(name, getattr(self, name), most=MAX_EXTENT))
        if getattr(self, least) is not None:
            first = whole_number(least, getattr(self, least), most=getattr(self, most))
            self._set(least, None if first == getattr(self, most) else first)
        whole_number(self.sizes[3], self.group_count, most=MAX_GROUPS)
        whole_number("top_k", self.fan_out, most=self.group_count)
        self._set("dtype", self._one_of("dtype", self.dtype, self.dtypes))
        if (layout := str(self.layout).strip().lower()) not in self.layouts:
            raise InputError(
                f"{type(self).__name__} takes layout {' or '.join(self.layouts)}, not {layout!r}"
            )
        self._set("layout", layout)
        self._set("routing", checked_routing(self.routing, self.group_count, self.fan_out))
        self._normalise_quantization()

    def _one_of(self, name: str, value: Any, dtypes: tuple[str, ...]) -> str:
        if (dtype := dtype_of(value).name) not in dtypes:
            raise InputError(f"{type(self).__name__} takes {name} {', '.join(dtypes)}; not {dtype}")
        return dtype

    def _normalise_quantization(self) -> None:
        self._set("scaling", str(self.scaling or "").strip().lower() or None)
        if self.scaling not in (None, *SCALINGS):
            raise InputError(f"unknown scaling {self.scaling!r}; use one of {', '.join(SCALINGS)}")
        self._set("weights", None if self.weights in (None, "") else format_of(self.weights).name)
        if not self.weights:
            return
        if self.in_type.size != 2:
            raise InputError(f"{self.weights} weights need dtype f16 or bf16, not {self.dtype}")
        if self.layout != "nt":
            raise InputError(f"{self.weights} weights need layout nt, not {self.layout}")
        rows = max(TILE_ROWS, format_of(self.weights).block_rows)
        for product in self.products:
            if product.n % rows:  # or a tile or a block would hold rows of two groups
                raise InputError(
                    f"{self.weights} packs {rows} rows together, so each matrix of {product.operand} "
                    f"needs a multiple of {rows} rows, and has {product.n}"
                )

    def _check_operands(self) -> None:
        for operand in self.operands.values():
            if operand.span_bytes > MAX_OPERAND_BYTES:
                size = operand.span_bytes / 2**40
                raise InputError(f"operand {operand.label} would span {size:.3g} TiB; the limit is 1 TiB")

    def _weights(self, product: Product) -> Operand:
        """Packed, the groups' matrices are one tall matrix."""
        name, n, k = product
        if self.weights:
            packing = Packing(format_of(self.weights), self.group_count * n, k)
            return Operand.dense(name, DTYPES["int32"], (packing.tiles, packing.tile_words), packed=packing)
        shape = (self.group_count, n, k) if self.layout == "nt" else (self.group_count, k, n)
        return Operand.dense(name, self.in_type, shape, transposed=self.layout == "nt")

    def _rows(self, name: str, dtype: DType, columns: int, **details: Any) -> Operand:
        extent = ROWS if self.run_time_extents else None
        return Operand.dense(name, dtype, (self.rows[-1], columns), run_time_rows=extent, **details)

    @property
    def in_type(self) -> DType:
        return DTYPES[self.dtype]

    @property
    def output(self) -> Operand:
        return next(each for each in self.operands.values() if each.written)

    @property
    def rows(self) -> range:
        most = getattr(self, self.sizes[0])
        return range(getattr(self, f"min_{self.sizes[0]}") or most, most + 1)

    def with_rows(self, least: int, most: int) -> Self:
        return replace(self, **{self.sizes[0]: most, f"min_{self.sizes[0]}": least})

    def at(self, rows: int) -> Self:
        return self.with_rows(rows, rows)

    @property
    def run_time_extents(self) -> dict[str, range]:
        return {ROWS: self.rows} if len(self.rows) > 1 else {}

    def with_extents(self, values: Mapping[str, int]) -> Self:
        return self.at(values[ROWS]) if self.run_time_extents else self

    @property
    def special_cases(self) -> tuple[Self, ...]:
        """Decoding spends most of its time on one token."""
        return (self.at(1),) if self.run_time_extents and self.rows[0] == 1 else ()

    def is_part_of(self, other: Workload) -> bool:
        if not isinstance(other, Routed) or self.rows[0] not in other.rows or self.rows[-1] not in other.rows:
            return False
        return other.with_rows(self.rows[0], self.rows[-1]) == self

    @property
    def quantized(self) -> bool:
        return bool(self.weights)

    @property
    def rounds(self) -> bool:
        """Whether 16-bit activations are rounded to fp8 before each product."""
        return bool(self.scaling) and not self.in_type.scaled

    def scale_width(self, k: int) -> int:
        """The elements of a row of activations that share a scale."""
        return min(k, SCALE_BLOCK) if self.scaling == "block" else k

    def refusal(self, on_gpu: bool) -> str | None:
        if self.rounds and (self.scaling, self.weights) not in ROUNDED_WITH.items():
            pairs = " or ".join(f"scaling={how} with weights={form}" for how, form in ROUNDED_WITH.items())
            return f"activations are rounded to fp8 only for {pairs}"
        return None

    @property
    def slots(self) -> int:
        """The pairs of a row and one of its groups."""
        return self.rows[-1] * self.fan_out

    @cached_property
    def chances(self) -> list[float]:
        return chances(self.routing, self.group_count, self.fan_out)

    @cached_property
    def busy_groups(self) -> float:
        """How many get a row, on average over its routings."""
        return max(1.0, sum(1 - (1 - chance) ** self.rows[-1] for chance in self.chances))

    @property
    def flops(self) -> int:
        return 2 * self.slots * sum(each.n * each.k for each in self.products)

    @property
    def bytes_moved(self) -> int:
        """The weights of an empty group are not read."""
        weights = {each.operand for each in self.products if not self.operands[each.operand].written}
        share = self.busy_groups / self.group_count
        return sum(
            int(each.data_bytes * (share if name in weights else 1)) for name, each in self.operands.items()
        )

    def bytes_to_check(self, on_gpu: bool) -> int:
        """Two cases of operands; for the references, one group's weights and every routing's bounds."""
        elements = sum(each.n * each.k for each in self.products)
        if on_gpu:  # the weights and a 16-bit copy for cuBLAS; tables of 32 rows a group; workspaces
            widths = sum(each.n + each.k for each in self.products)
            stored = sum(each.span_bytes for each in self.operands.values())
            decoded = 2 * self.group_count * elements * bool(self.weights or self.scaling)
            return 2 * (stored + decoded) + (512 * self.group_count + 16 * self.slots) * widths
        decoded = 4 * int(min(self.group_count, 32 * self.busy_groups)) * elements * self.quantized
        widest = self.slots * max(max(each.n, each.k) for each in self.products)
        stored = 2 * sum(each.span_bytes for each in self.operands.values())
        return (
            stored
            + decoded
            + 32 * elements
            + 48 * widest
            + 16 * self.output.span_bytes
            + 24 * self.output.span
        )

    def distance(self, other: Workload) -> float:
        if not isinstance(other, Routed) or other.kind != self.kind:
            return math.inf
        sizes = sum(abs(math.log2(getattr(self, name) / getattr(other, name))) for name in self.sizes)
        unlike = (self.in_type.size, self.layout, self.weights) != (
            other.in_type.size,
            other.layout,
            other.weights,
        )
        return float(sizes + 8 * unlike + 0.1 * (self != other))

    def _text(self) -> list[str]:
        first = f"{self.rows[0]}.." * (len(self.rows) > 1)
        shape = first + "x".join(str(getattr(self, name)) for name in self.sizes[:3])
        counts = [f"{name}={getattr(self, name)}" for name in self.sizes[3:]]
        options = [f"{name}={value}" for name in ("weights", "scaling") if (value := getattr(self, name))]
        if self.routing != UNIFORM:
            recorded = f"counts:{digest(self.routing)[:6]}"
            options.append(f"routing={self.routing if isinstance(self.routing, str) else recorded}")
        return [self.kind, shape, *counts, self.in_type.short, self.layout, *self._words(), *options]

    def __str__(self) -> str:
        return " ".join(self._text())

    @property
    def name(self) -> str:
        """An identifier such as `grouped_64x512x256_groups8_bf16_nt`."""
        words = "_".join(self._text()).replace("..", "to").replace("->", "to_")
        return "".join(each for each in words if each.isalnum() or each == "_")

    @property
    def symbol(self) -> str:
        """The name drops the points and commas of numbers, so a hash stands in for them."""
        exact = not any(each in str(self).replace("..", "") for each in ".,")
        return self.name if exact else f"{self.name}_{digest(self.describe(defaults=False))[:12]}"

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in self.describe(False).items() if name != "kind")
        return f"{type(self).__name__}({', '.join(given)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_description, (self.describe(),)

    def describe(self, defaults: bool = True) -> dict[str, Any]:
        found: dict[str, Any] = {"kind": self.kind}
        for field in fields(self):
            if (value := getattr(self, field.name)) != field.default or defaults:
                found[field.name] = list(value) if isinstance(value, tuple) else value
        return found

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self:
        arguments = {name: value for name, value in description.items() if name != "kind"}
        needed = {field.name for field in fields(cls) if field.default is MISSING}
        if not needed <= arguments.keys() <= {field.name for field in fields(cls)}:
            raise InputError(f"this release cannot read the workload {dict(description)}; upgrade metasched")
        return cls(**arguments)
