import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import run_json

from metasched import InputError, Matmul
from metasched.shape_files import ShapeRow, count_workloads, read_shapes

CLEAN = "group,m,n,k,dtype,epilogue\nlarge,4096,8,16,bf16,bias+gelu\nsmall,1,2,3,,\n"
EXPECTED = [
    ShapeRow(Matmul(4096, 8, 16, dtype="bf16", layout="nt", epilogue="bias+gelu"), "large"),
    ShapeRow(Matmul(1, 2, 3, dtype="f16", layout="nt"), "small"),
]
FORMS = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "crlf and semicolons": CLEAN.replace("\n", "\r\n").replace(",", ";").encode(),
    "title, comments and blank rows": f"My shapes é,,\n\n{CLEAN}# the end\n,,,,,\n".encode("cp1252"),
    "spaces and capitals": CLEAN.replace(",", " , ").replace("m , n", "M , N").encode(),
    "spreadsheet numbers": CLEAN.replace("4096", '"4,096"').replace("16,bf", "16.0,bf").encode(),
    "exponents": CLEAN.replace("4096", "4.096E+03").replace(",1,", ",1.00E+00,").encode(),
    "a note of two lines": CLEAN.replace("epilogue", "epilogue,note")
    .replace("gelu", 'gelu,"a\n""b"""')
    .encode(),
    "copied from Markdown": f"```csv\n{CLEAN}```\n".encode(),
    "other columns": b"K,note,N,M,Group,DType,Epilogue\n16,x,8,4096,large,bf16,bias+gelu\n3,y,2,1,small\n",
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "shapes.csv").write_bytes(content)
        return read_shapes(path, dtype="f16", layout="nt")

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(form, read):
    assert read(FORMS[form]) == EXPECTED


def test_one_shape_a_line(read):
    assert [(row.workload.m, row.workload.k) for row in read(b"1x2x3\n\n4,5,6  # second\n")] == [
        (1, 3),
        (4, 6),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no workloads"),
        (b"m,n,k\n", "no workloads"),
        pytest.param(b"x" * 100_001, "no table of shapes", id="one long line"),
        (b"\x7fELF\x02\x01\x00\x00", "not a text file"),
        (b"m,n,k\n1,2,3\n\n4.096,2,3\n", "line 4: m must be a whole number"),
        (b"m,n,k\n1.43E+04,2,3\n", "line 2: m must be a whole number"),
        (b"group,m,n,k\na,1,2,3\nTotal,1,2,3\n", "line 3: this looks like a row of totals"),
        (b'[\n{"m": 1, "n": 2, "k": 3},\n{"m": 1.5, "n": 2, "k": 3}]', "line 3: m must be a whole number"),
        (b'[{"m": 1, "n": 2, "k": 3},', "not closed"),
        (b'{"model_type": "gpt2"}', "--tokens"),
        (b"m,n,k,bpreshuffle\n1,2,3,True\n", "line 2: pre-shuffled"),
        (b"GemmTunableOp_c10::complex<float>_NN,nn_1_2_3\n", "line 1: cannot read the TunableOp entry"),
        (b"ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_1_2_3_rw_1\n", "per-tensor scales"),
        (b"m,n,k\n1,2\n", "line 2: k is missing"),
        (b"m,n,k\n4,096,2,3\n", "line 2: 4 cells under 3 columns"),
        (b"m,n,k,dtype\n1,2,3,f7\n", "line 2: unknown dtype"),
        (b"m,n,k,M\n1,2,3,4\n", "appears twice"),
        (b"m,n\n1,2\n", "line 1: cannot read the shape"),
    ],
)
def test_bad_files_are_refused_with_their_line(content, message, read):
    with pytest.raises(InputError, match=message):
        read(content)


JSON_ROWS = [
    {
        "Group": "large",
        "M": 4096,
        "N": 8,
        "K": 16.0,
        "dtype": "bf16",
        "epilogue": ["bias", "gelu"],
        "note": {},
    },
    {"group": "small", "m": "1", "n": 2, "k": 3, "dtype": None},
]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(JSON_ROWS, indent=2),
        json.dumps({"workloads": JSON_ROWS}),
        "# saved by a script\r\n" + "\r\n\r\n".join(map(json.dumps, JSON_ROWS)),
        json.dumps([{"workload": row.workload.describe(), "group": row.group} for row in EXPECTED]),
    ],
    ids=["array", "object", "lines", "our own output"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json(text, encoding, read):
    assert read(text.encode(encoding)) == EXPECTED


def test_flags_and_counts(read):
    rows = read(b"B,M,N,K,bias,trans_b,calls\n2,1,2,3,True,False,5\n1,1,2,3,False,1,\n2,1,2,3,yes,no,2\n")
    assert count_workloads(rows) == {
        Matmul(1, 2, 3, 2, "f16", epilogue="bias"): 7,
        Matmul(1, 2, 3, dtype="f16", layout="nt"): 1,
    }


def test_tunableop(read):
    rows = read(
        b"sep=,\nValidator,PT_VERSION,2.4.0\nMy results\n"
        b"GemmTunableOp_Half_TN,,tn_4096_16_1024,Default,inf\n"
        b"GemmTunableOp_tf32_NT,nt_30_20_10_ld_32_24_40\n"
        b"GemmAndBiasTunableOp_BFloat16_TN,tn_30_1_10_ld_10_1_1,Gemm_1,0.1\n"
        b"GemmStridedBatchedTunableOp_double_NN,nn_30_20_10_B_4_ld_30_10_30\n"
        b"ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_32_16_64_ld_64_64_32_rw_0_bias_Half\n"
    )
    assert [row.workload for row in rows] == [
        Matmul(16, 4096, 1024, dtype="f16", layout="nt"),
        Matmul(20, 30, 10, layout="tn", precision="tf32", ldb=32, lda=24, ldc=40),
        Matmul(1, 30, 10, dtype="bf16", layout="nt", epilogue="bias"),
        Matmul(20, 30, 10, 4, "f64"),
        Matmul(16, 32, 64, dtype="fp8", out_dtype="f16", layout="nt", epilogue="bias"),
    ]


LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_inner": None, "vocab_size": 50257}
BERT = {"model_type": "bert", "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
SMALL_BLOCK = ("2304x768", "768x768", "3072x768", "768x3072")


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (
            LLAMA,
            {f"{size} bf16 nt": 32 for size in ("6144x4096", "4096x4096", "28672x4096", "4096x14336")}
            | {"128256x4096 bf16 nt": 1},
        ),
        (GPT2, {f"{size} f32 nn bias": 12 for size in SMALL_BLOCK} | {"50257x768 f32 nt": 1}),
        (BERT, {f"{size} f32 nt bias": 12 for size in SMALL_BLOCK}),
    ],
    ids=["llama", "gpt2", "bert"],
)
def test_model_configs(config, layers, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(config, indent=2))
    listed = run_json("shapes", path, "--tokens", "1,16")
    found = {str(Matmul.from_description(each["workload"])): each["count"] for each in listed}
    assert found == {f"{m}x{layer}": count for layer, count in layers.items() for m in (1, 16)}
    assert {row.workload.dtype for row in read_shapes(path, tokens=[1], dtype="f16")} == {"float16"}


def test_bad_rows_can_be_skipped_but_not_silently(tmp_path, caplog):
    (path := tmp_path / "shapes.jsonl").write_text('{"m": 1, "n": 2, "k": 3}\n{"m": 1, "n"\n[4, 5, 6]\n')
    assert [row.workload.m for row in read_shapes(path, skip_bad_rows=True)] == [1, 4]
    assert "line 2: not valid JSON" in caplog.text


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(
    st.sampled_from([*FORMS.values(), json.dumps(JSON_ROWS).encode(), json.dumps(LLAMA).encode()]),
    st.integers(0, 200),
    st.binary(max_size=4) | st.sampled_from([b'"', b"[", b"{}", b",", b"\n", b"null", b"[[1]]"]),
)
def test_damaged_files_give_rows_or_an_input_error(tmp_path_factory, content, place, noise):
    (path := tmp_path_factory.getbasetemp() / "damaged").write_bytes(
        content[:place] + noise + content[place + 1 :]
    )
    try:
        rows = read_shapes(path, tokens=[1] if b"llama" in content else [])
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert rows


@pytest.mark.parametrize(
    "content",
    [b"1x1x1\n" * 50_001, b'{"shapes": [' + b"[1,1,1]," * 50_000 + b"[1,1,1]]}"],
    ids=["lines", "json"],
)
def test_too_many_rows(content, read):
    with pytest.raises(InputError, match="at most 50,000 rows"):
        read(content)


def test_a_config_with_numbers_as_other_tools_write_them(tmp_path):
    (path := tmp_path / "config.json").write_text('{"n_embd": 8.0, "n_layer": "2", "vocab_size": 11}')
    assert [(row.workload.n, row.count) for row in read_shapes(path, tokens=[1])][::4] == [(24, 2), (11, 1)]


def test_ranges_of_m(read):
    expected = [ShapeRow(Matmul(64, 8, 4, dtype="f16", layout="nt", min_m=2))]
    for content in (b"2..64x8x4", b"m,n,k\n2..64,8,4", b'{"min_m": 2, "m": 64, "n": 8, "k": 4}'):
        assert read(content) == expected


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#NAME?", '"#WERT!"', "#NV", "#####"])
@pytest.mark.parametrize("header", ["m,n,k\n", "1x1x1\n"])
def test_a_spreadsheets_error_is_no_comment(cell, header, read):
    comments = "#####,,\n# why?, 2 more\n#8,8,8\n"
    assert read(f"{header}{comments}4,5,6\n".encode())[-1].workload.m == 4
    with pytest.raises(InputError, match="line 2: m "):
        read(f"{header}{cell},2,3\n4,5,6\n".encode())


def test_a_row_is_named_by_its_first_line(read):
    with pytest.raises(InputError, match="line 5: m must"):
        read(b'm;n;k;note\n1;2;3;"a\n\n# b"\nx;2;3;"c\nd"\n')


def test_a_stray_quote_loses_no_row(read):
    rows = read(b'"Big" shapes\nm,n,k,note\n1,2,3,"open\n2,2,3,"shut" \n# see,"this\n3,2,3,x\n')
    assert [row.workload.m for row in rows] == [1, 2, 3]


def test_only_rows_count_towards_the_limit(read, monkeypatch):
    monkeypatch.setattr("metasched.shape_files.text.MAX_ROWS", 3)
    assert len(read(b"Title\nm,n,k\n" + b"1,2,3\n\n" * 3 + b"# the end\n")) == 3
