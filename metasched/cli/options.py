"""Options that several commands share."""

from typing import Annotated, Any

from typer import Option

_WORKLOAD, _MEMORY, _SEARCH = "Workload", "Memory layout, in elements", "Search"


def _option(help_text: str, panel: str | None = None, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help_text, rich_help_panel=panel, **settings)


DType = Annotated[str, _option("Of A and B: f16, bf16, f32, f64, fp8, int8, int32 or uint32.", _WORKLOAD)]
OutDType = Annotated[
    str | None, _option("Of C. By default the inputs'; int32 for int8, bf16 for fp8.", _WORKLOAD)
]
Layout = Annotated[str, _option("nn, nt, tn or tt: A, then B; t is stored transposed.", _WORKLOAD)]
Batch = Annotated[int, _option("Matrices in each operand.", _WORKLOAD)]
Epilogue = Annotated[str, _option("Steps to fuse, such as bias+gelu or scale(2,1)+silu+mul.", _WORKLOAD)]
Precision = Annotated[str | None, _option("tf32 lets tensor cores round float32 inputs.", _WORKLOAD)]
Accumulate = Annotated[bool, _option("Add the result to C.", _WORKLOAD, "--accumulate")]
Pitch = Annotated[int | None, _option("From one stored row to the next.", _MEMORY)]
Stride = Annotated[int | None, _option("From one matrix of the batch to the next.", _MEMORY)]

Target = Annotated[str, _option("auto, cpu, cuda or cuda:N.", _SEARCH)]
Strategy = Annotated[str | None, _option("replay-trace.", _SEARCH)]
Trials = Annotated[int | None, _option("For each workload, stored ones included. 64 unless --time.", _SEARCH)]
TrialsPerIter = Annotated[int, _option("Candidates in a batch.", _SEARCH)]
Time = Annotated[str | None, _option("Search time, such as 60s or 3m; a short race follows.", _SEARCH)]
Timeout = Annotated[
    str | None, _option("Limit for one candidate's run; by default it grows with the size.", _SEARCH)
]
Threads = Annotated[int | None, _option("Sampling threads.", _SEARCH)]
Seed = Annotated[int, _option("The same seed gives the same candidates.", _SEARCH)]
Spaces = Annotated[list[str] | None, _option("Search this space only; may be repeated.", _SEARCH, "--space")]

Db = Annotated[
    str | None, _option("A path or SQLAlchemy URL. By default $METASCHED_DB, or your data folder.")
]
Json = Annotated[bool, _option("Print one JSON array; all else goes to stderr.", None, "--json")]
