"""Other tools' records of what ran, and files that must not be misread in silence."""

import gzip
import json

import pytest
from folders import ROOT

from metasched import Experts, GroupedMatmul, InputError, Matmul, read_shapes
from metasched.shape_files import count_workloads


@pytest.fixture
def read(tmp_path):
    def read(text, name="file", **options):
        (path := tmp_path / name).write_text(text, encoding="utf-8")
        return count_workloads(read_shapes(path, **options))

    return read


def test_a_real_profiler_trace(tmp_path, caplog):
    import torch

    x, layer = torch.ones(2, 8, 16), torch.nn.Linear(16, 24)
    fp8, scale = torch.ones(48, 32).to(torch.float8_e4m3fn), torch.tensor(1.0)

    def program():
        layer(x), layer(x)
        torch.nn.functional.linear(x[0, :, :12].double(), layer.weight[:, :12].double())
        x[0, :, :12] @ layer.weight[:12, :10]
        x @ x.transpose(1, 2)
        torch.addmm(torch.ones(16, 16), x[0].T, x[0], alpha=0.5)
        torch.ones(8, 24).addmm_(x[0], layer.weight.T)
        torch._addmm_activation(layer.bias, x[0], layer.weight.T)
        layer.weight @ x[0, 0]
        torch._int_mm(torch.ones(32, 8, dtype=torch.int8), torch.ones(8, 16, dtype=torch.int8))
        torch._scaled_mm(fp8[:16], fp8.T, scale, scale, out_dtype=torch.float16)
        torch.nn.functional.conv1d(x, torch.ones(4, 8, 3))

    for name, shapes in (("trace.json.gz", True), ("bare.json", False)):
        with torch.no_grad(), torch.profiler.profile(record_shapes=shapes) as profile:
            program()
        profile.export_chrome_trace(str(tmp_path / name))
    assert count_workloads(read_shapes(tmp_path / "trace.json.gz")) == {
        Matmul(16, 24, 16, layout="nt", epilogue="bias"): 2,
        Matmul(8, 24, 12, dtype="f64", layout="nt"): 1,
        Matmul(8, 10, 12, lda=16, ldb=16): 1,
        Matmul(8, 8, 16, batch=2, layout="nt"): 1,
        Matmul(16, 16, 8, layout="tn", epilogue="scale(0.5)+add"): 1,
        Matmul(8, 24, 16, layout="nt", accumulate=True): 1,
        Matmul(8, 24, 16, layout="nt", epilogue="bias+relu"): 1,
        Matmul(24, 1, 16): 1,
        Matmul(32, 16, 8, dtype="int8"): 1,
        Matmul(16, 48, 32, dtype="fp8", out_dtype="f16", layout="nt"): 1,
    }
    assert "left out: aten::convolution (1 calls)" in caplog.text
    retyped = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))
    for event in (each for each in retyped["traceEvents"] if each.get("name") == "aten::addmm"):
        event["name"] += " "
        event["args"]["Input Dims"] = [list(map(str, sizes)) for sizes in event["args"]["Input Dims"]]
    (tmp_path / "retyped.json").write_text(json.dumps(retyped))
    assert read_shapes(tmp_path / "retyped.json") == read_shapes(tmp_path / "trace.json.gz")
    with pytest.raises(InputError, match="record_shapes=True"):
        read_shapes(tmp_path / "bare.json")


def logged(a, b, d, compute="", tail="beta=0 outOfPlace=0", address="0X1", kind="Trace"):
    return (
        f"[2026-03-01 10:00:00][cublasLt][7][{kind}][cublasLtMatmul] A={address} Adesc=[type={a}] B=0X2 "
        f"Bdesc=[type={b}] C=0X3 Cdesc=[type={d}] D=0X3 Ddesc=[type={d}] "
        f"computeDesc=[computeType=COMPUTE_32F{compute}] algo=[algoId=21] {tail}\n"
    )


LINEAR = ("R_16BF rows=64 cols=96 ld=64", "R_16BF rows=64 cols=8 ld=72", "R_16BF rows=96 cols=8 ld=96")


def test_a_cublaslt_log(read):
    batched = [
        f"R_32F rows={rows} cols={columns} ld={rows} batchCount=3 stridedBatchOffset={stride}"
        for rows, columns, stride in ((5, 7, 0), (6, 7, 42), (5, 6, 30))
    ]
    by_rows = [f"R_16F rows={r} cols={c} ld={c} order=ORDER_ROW" for r, c in ((2, 4), (3, 4), (2, 3))]
    fp8 = [each.replace("R_16BF", "R_8F_E4M3") for each in LINEAR[:2]]
    text = (
        "the program's own output\n"
        + logged(*LINEAR, " transa=OP_T epilogue=EPILOGUE_GELU_BIAS")
        + logged(*LINEAR, " transa=OP_T epilogue=EPILOGUE_GELU_BIAS", kind="Api")
        + logged(*LINEAR, " transa=OP_T epilogue=EPILOGUE_GELU_BIAS", address="0X7F00")
        + logged(*batched, "_FAST_TF32 transb=OP_T", "beta=1 outOfPlace=0")
        + logged(*by_rows, " transb=OP_T")
        + logged(*fp8, LINEAR[2], " transa=OP_T aScaleMode=OUTER_VEC_32F bScaleMode=OUTER_VEC_32F")
    )
    assert read(text) == {
        Matmul(8, 96, 64, dtype="bf16", layout="nt", epilogue="bias+gelu_tanh", lda=72): 2,
        Matmul(6, 5, 7, 3, layout="tn", precision="tf32", accumulate=True, stride_b=0): 1,
        Matmul(2, 3, 4, dtype="f16", layout="nt"): 1,
        Matmul(8, 96, 64, dtype="fp8", layout="nt", scaling="row", lda=72): 1,
    }


def test_a_trace_may_be_longer_than_a_list(read, monkeypatch):
    monkeypatch.setattr("metasched.shape_files.text.MAX_FILE_BYTES", 1000)
    monkeypatch.setattr("metasched.shape_files.text.MAX_ROWS", 10)
    assert list(read(logged(*LINEAR, " transa=OP_T") * 50).values()) == [50]
    with pytest.raises(InputError, match="the limit for a list of shapes"):
        read("1x1x1\n" * 200)


HIPBLASLT = (
    "transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,ldb,stride_b,ldc,stride_c,ldd,"
    "stride_d,a_type,b_type,c_type,d_type,compute_type,activation_type,bias_vector,us\n"
)
HIPBLASLT_ROW = "T,N,0,1,96,8,64,1,64,0,0,72,0,96,0,96,0,f16_r,f16_r,f32_r,f32_r,f32_r,relu,1,{}\n"


def test_a_tools_table_from_a_spreadsheet(read):
    retyped = HIPBLASLT.replace("transA,transB", "Trans A,Trans B") + HIPBLASLT_ROW.replace(",0,", ",0.0,")
    assert read(retyped) == read(HIPBLASLT + HIPBLASLT_ROW)


def test_the_output_of_hipblaslt_bench(read):
    text = (
        "hipBLASLt version: 1000\nwith 200 GB memory, max. SCLK 2100 MHz, compute capability 9.4\n" * 30
        + f"[0]:{HIPBLASLT}    {HIPBLASLT_ROW.format(3.5)}    --Solution index: 7\n"
        + f"[1]:{HIPBLASLT}    {HIPBLASLT_ROW.format(4.5)}"
        + "N,T,0,2,5,6,7,2,5,35,1,6,42,5,30,5,30,f32_r,f32_r,f32_r,f32_r,xf32_r,none,0,1.5\n"
    )
    assert read(text) == {
        Matmul(8, 96, 64, dtype="f16", out_dtype="f32", layout="nt", epilogue="bias+relu", lda=72): 1,
        Matmul(6, 5, 7, 2, layout="tn", precision="tf32", epilogue="scale(2)", accumulate=True): 1,
    }


CUTLASS = "Problem,Provider,OperationKind,Operation,gemm_kind,m,n,k,A,B,C,D,alpha,beta,batch_count,op_class\n"


@pytest.mark.parametrize("delimiter", ",;")
def test_a_table_of_the_cutlass_profiler(read, delimiter):
    rows = (
        "1,CUTLASS,gemm,one,universal,8,96,64,bf16:row,bf16:column,void:column,bf16:row,1,0,1,tensorop\n"
        "1,CUTLASS,gemm,two,universal,8,96,64,bf16:row,bf16:column,void:column,bf16:row,1,0,1,tensorop\n"
        "2,CUTLASS,gemm,six,universal,5,6,7,f32:column,f32:row,f32:column,f32:column,1,1,4,simt\n"
    )
    assert read((CUTLASS + rows).replace(",", delimiter)) == {
        Matmul(8, 96, 64, dtype="bf16", layout="nt"): 1,
        Matmul(6, 5, 7, 4, layout="tn", accumulate=True): 1,
    }


VLLM = json.dumps({"triton_version": "3", "1": {"BLOCK_SIZE_M": 16}, "64": {"BLOCK_SIZE_M": 64}}, indent=4)


@pytest.mark.parametrize(("ending", "scaling"), [("", "tensor"), (",block_shape=[128, 128]", "block")])
def test_vllms_configurations(read, ending, scaling):
    assert read(VLLM, f"N=256,K=512,device_name=GPU,dtype=fp8_w8a8{ending}.json") == {
        Matmul(m, 256, 512, dtype="fp8", layout="nt", scaling=scaling): 1 for m in (1, 64)
    }


def test_vllms_configurations_of_experts(read, caplog):
    assert read(VLLM, "E=8,N=96,device_name=GPU.json", hidden_size=128, top_k=2, dtype="f16") == {
        Experts(tokens, 128, 96, 8, 2, "f16"): 1 for tokens in (1, 64)
    }
    name = "E=8,N=256,device_name=GPU,dtype=fp8_w8a8,block_shape=[128, 128].json"
    assert read(VLLM, name, hidden_size=128, top_k=2) == {
        Experts(tokens, 128, 256, 8, 2, "bf16", weights="fp8:b128", scaling="block"): 1 for tokens in (1, 64)
    }
    assert "uniform routing" in caplog.text
    with pytest.raises(InputError, match="--hidden-size and --top-k"):
        read(VLLM, "E=8,N=96,device_name=GPU.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VLLM, "in the file's name"),
        (logged(*LINEAR, " epilogue=EPILOGUE_DGELU"), "line 1: EPILOGUE_DGELU is not supported"),
        (logged(*LINEAR, " aScaleMode=VEC32_UE8M0"), "VEC32_UE8M0"),
        (logged(*LINEAR, tail="beta=0.5"), "beta is 0.5"),
        (logged(*LINEAR)[:130], "cut short"),
        (logged(*LINEAR, kind="Api"), "CUBLASLT_LOG_LEVEL"),
        (HIPBLASLT + HIPBLASLT_ROW.replace("T,N,0", "T,N,1"), "line 2: grouped_gemm is not"),
        (HIPBLASLT + HIPBLASLT_ROW.replace("f16_r,f16_r", "f16_r,bf16_r"), "two types"),
        (HIPBLASLT + HIPBLASLT_ROW.partition(",relu")[0], "cut short"),
        (HIPBLASLT + HIPBLASLT_ROW + "T,N,0", "line 3: .* cut short"),
        (CUTLASS + "1,CUTLASS,conv2d,one,,1,2,3,,,,,1,0,1,simt\n", "conv2d is not supported"),
        ("M,K,N,Bias\n1,2,3,4\n", "line 2: bias must be true, false or the length N"),
        ("Dear reader,\nhere are my shapes.\n", "format is unknown"),
        ("[INFO] started\n[INFO] done\n", "format is unknown"),
        ('{"name": "a package", "version": 2}', "format is unknown"),
        (
            '{\n  "model_type": "llama",\n  "hidden_size": 8\n  "a": [\n 1]\n}',
            r"line 4: not valid JSON.* column 3",
        ),
        (
            '[\n {"m": 1, "n": 2, "k": 3},\n {"m": 1,\n  "n": 2, "k": }\n]',
            r"line 4: not valid JSON.* column 16",
        ),
    ],
    ids=lambda value: value[-24:],
)
def test_a_refusal_is_one_line_with_the_true_cause(read, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(text)
    assert (
        len(str(refusal.value).removesuffix("\n--skip-bad-rows goes on without such rows").split("\n")) == 1
    )


def test_a_damaged_archive(tmp_path):
    (path := tmp_path / "shapes.gz").write_bytes(gzip.compress(b"1x2x3\n" * 100)[:-12])
    with pytest.raises(InputError, match="cannot read"):
        read_shapes(path)


def test_a_bias_may_be_given_as_its_length(read):
    assert list(read("M,K,N,Bias\n9,5,20,20.0\n6,15,3,\n")) == [
        Matmul(9, 20, 5, epilogue="bias"),
        Matmul(6, 3, 15),
    ]


def test_ignored_columns_that_change_the_product_are_named(read, caplog):
    read("m,n,k,time_us,fraction,note\n1,2,3,4,0.5,fast\n")
    assert not caplog.text
    read("m,n,k,a_type,Transpose B,act,x,note,beta\n1,2,3,f16,1,tanh,torch.bfloat16,fast,\n")
    assert caplog.text.rstrip().endswith("change the product: a_type, transpose_b, act, x")
    read("m,n,k,transA,transB\n1,2,3,T,N\n")
    assert "column-major" in caplog.text


def test_a_table_of_expert_layers(read, caplog):
    header = "tokens,hidden,inner,experts,top_k,dtype,activation,bias,interleaved,layout,routing,count\n"
    rows = '1..16,256,128,4,2,f16,,,,,skew:1,3\n1,256,128,4,2,,gpt-oss,1,yes,nn,"5,0,1,2",\n'
    counts = read(header + rows)
    assert counts == {
        Experts(range(1, 17), 256, 128, 4, 2, "f16", routing="skew:1"): 3,
        Experts(
            1,
            256,
            128,
            4,
            2,
            "f32",
            "gpt-oss",
            bias=True,
            interleaved=True,
            layout="nn",
            routing=[5, 0, 1, 2],
        ): 1,
    }
    assert (
        read(json.dumps([{"workload": each.describe(), "count": n} for each, n in counts.items()])) == counts
    )
    assert not caplog.text
    with pytest.raises(InputError, match="line 2: Experts takes no epilogue"):
        read(header + rows, epilogue="relu")
    with pytest.raises(InputError, match="line 2: top_k is missing"):
        read(header + "1,256,128,4")


def test_one_group_or_a_label_leaves_a_plain_product(read):
    assert read("m,n,k,groups\n8,16,32,1\n4,16,32,mlp\n") == {Matmul(8, 16, 32): 1, Matmul(4, 16, 32): 1}


def test_a_column_of_groups(read, caplog):
    counts = read("m,n,k,groups,tokens,routing\n1..8,16,32,4,x,skew:2\n8,16,32,,7,\n")
    assert list(counts) == [GroupedMatmul(range(1, 9), 16, 32, 4, routing="skew:2"), Matmul(8, 16, 32)]
    assert read(json.dumps([each.describe() for each in counts])) == counts and not caplog.text


def test_the_suite_of_experts():
    rows = read_shapes(ROOT / "benchmarks/suite_experts.csv")
    assert len(rows) == 15 and (rows[0].group, rows[0].workload) == (
        "qwen3-30b",
        Experts(1, 2048, 768, 128, 8, "bf16"),
    )
    assert rows[8].workload == Experts(64, 7168, 256, 256, 8, "bf16", weights="fp8:b128", scaling="block")
