import pytest

from metasched import InputError, Matmul
from metasched.shape_files import ShapeRow, read_shapes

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
        (b"\x7fELF\x02\x01\x00\x00", "not a text file"),
        (b"m,n,k\n1,2,3\n\n4.096,2,3\n", "line 4: m must be a whole number"),
        (b"m,n,k\n1.43E+04,2,3\n", "line 2: m must be a whole number"),
        (b"group,m,n,k\na,1,2,3\nTotal,1,2,3\n", "line 3: this looks like a row of totals"),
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
