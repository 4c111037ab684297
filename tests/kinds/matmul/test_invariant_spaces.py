"""Under `invariant=True`, all the kernels that the spaces offer give a row the same bits."""

from dataclasses import replace

import pytest
from drawing import CPU_SPACES, GPU_SPACES, draw_kernels
from oracle import build, kernel_of, make_operands

from metasched import BuildError, InputError, Matmul
from metasched.shape_files import read_shapes
from metasched.spaces import SPACES
from metasched.target import generic_gpu


def offered(workload, target):
    return [name for name in GPU_SPACES + CPU_SPACES if SPACES[name].share(workload, target)]


def first_rows(workload, target, sizes, count):
    """The different results for one row, from kernels for each (least M, M)."""
    whole, found = make_operands(workload), set()
    for least, m in sizes:
        part = replace(workload, m=m, min_m=least)
        operands = {name: array for name, array in whole.items() if name not in ("a", "b", "c")}
        for space in offered(part, target):
            for candidate in draw_kernels(space, part, target, m, count):
                kernel = kernel_of(part, target, build(part, target, candidate))
                # The row comes last, and so in another place of its tile each time.
                found.add(kernel(whole["a"][-(least or m) :].copy(), whole["b"], **operands)[-1].tobytes())
    return found


@pytest.mark.parametrize("fields", [{"layout": "nt", "epilogue": "bias+silu"}, {"dtype": "f16"}], ids=str)
def test_cpu_kernels_agree(fields, cpu):
    workload = Matmul(70, 40, 1100, out_dtype="f32", invariant=True, **fields)
    assert len(first_rows(workload, cpu, [(None, 1), (5, 16), (None, 70)], 2)) == 1


def test_ordinary_cpu_kernels_do_not_agree(cpu):
    assert len(first_rows(Matmul(1, 40, 1104, layout="nt"), cpu, [(None, 1)], 1)) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize("dtype", ["bf16", "fp8", "f32", "f64", "tf32"])
def test_gpu_kernels_agree(dtype, layout, gpu):
    types = {"dtype": "f32", "precision": dtype} if dtype == "tf32" else {"dtype": dtype}
    # Narrow outputs would round most differences away.
    out = "f64" if dtype == "f64" else "f32"
    workload = Matmul(700, 1000, 2200, out_dtype=out, layout=layout, epilogue="bias", invariant=True, **types)
    assert len(first_rows(workload, gpu, [(None, 1), (5, 16), (None, 150), (300, 700)], 3)) == 1


@pytest.mark.parametrize(
    ("arch", "dtype", "space"),
    [
        ("sm_90a", "bf16", "hopper"),
        ("sm_90a", "f32", "fma"),
        ("sm_90a", "f64", "mma"),
        ("sm_89", "fp8", "mma"),
        ("sm_80", "fp8", "cuda_cores"),
        ("sm_75", "f16", "cuda_cores"),
    ],
)
def test_one_space_serves_every_m(arch, dtype, space):
    for m in (1, 16, 4096):
        assert offered(Matmul(m, 512, 512, dtype=dtype, layout="nt", invariant=True), generic_gpu(arch)) == [
            space
        ]


def test_integers_keep_every_space():
    workload, target = Matmul(2, 512, 512, dtype="int8", layout="nt"), generic_gpu("sm_90a")
    assert offered(replace(workload, invariant=True), target) == offered(workload, target)


def test_a_kernel_with_another_order_is_refused():
    workload, target = Matmul(2, 512, 4096, dtype="bf16", layout="nt"), generic_gpu("sm_90a")
    split = next(each for each in SPACES["hopper"].sketches(workload, target) if each.fixed["split_k"] > 1)
    gemv = SPACES["gemv"].sketches(workload, target)[0]
    for space, sketch in (("hopper", split), ("gemv", gemv)):
        decisions = next(
            each for each in sketch.all_decisions() if not SPACES[space].reject(workload, target, each)
        )
        with pytest.raises(BuildError, match="another order"):
            SPACES[space].program(replace(workload, invariant=True), target, decisions)


def test_the_field_is_part_of_the_key_only_when_set(tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k,invariant\n2,3,4,yes\n2,3,4,\n")
    fixed, free = (row.workload for row in read_shapes(tmp_path / "shapes.csv"))
    assert fixed.describe(defaults=False) == free.describe(defaults=False) | {"invariant": True}
    assert "invariant" not in free.describe(defaults=False)
    assert str(fixed) == "2x3x4 f32 nn invariant"
    with pytest.raises(InputError, match="invariant must be True or False"):
        Matmul(2, 3, 4, invariant="no")
