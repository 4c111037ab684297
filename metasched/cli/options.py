"""Options that several commands share."""

from typing import Annotated, Any

from typer import Option

from metasched.workload.formats import FORMATS as WEIGHT_FORMATS

_WORKLOAD, _MEMORY, _SEARCH = "Workload", "Memory layout, in elements", "Search"


def _option(help_text: str, panel: str | None = None, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help_text, rich_help_panel=panel, **settings)


DType = Annotated[
    str | None,
    _option("Of A and B: f32 (the default), f16, bf16, f64, fp8, int8, int32 or uint32.", _WORKLOAD),
]
OutDType = Annotated[
    str | None, _option("Of C. By default the inputs'; int32 for int8, bf16 for fp8.", _WORKLOAD)
]
Layout = Annotated[
    str | None, _option("nn (the default), nt, tn or tt: A, then B; t is stored transposed.", _WORKLOAD)
]
Batch = Annotated[int | None, _option("Matrices in each operand.", _WORKLOAD)]
Epilogue = Annotated[
    str | None, _option("Steps to fuse, such as bias+gelu or scale(2,1)+silu+mul.", _WORKLOAD)
]
Precision = Annotated[str | None, _option("tf32 lets tensor cores round float32 inputs.", _WORKLOAD)]
Weights = Annotated[
    str | None, _option(f"The format of a quantised B: {', '.join(WEIGHT_FORMATS)}.", _WORKLOAD)
]
Scaling = Annotated[
    str | None, _option("For fp8: a scale for each tensor (the default), row or block.", _WORKLOAD)
]
Accumulate = Annotated[bool, _option("Add the result to C.", _WORKLOAD, "--accumulate")]
Invariant = Annotated[
    bool, _option("A row's bits depend neither on M nor on the other rows.", _WORKLOAD, "--invariant")
]
Gate = Annotated[
    str | None, _option("silu, gelu, gelu_tanh or relu: the product is gate(A @ B) * (A @ up).", _WORKLOAD)
]
Norm = Annotated[float | None, _option("The epsilon of an RMSNorm of A's rows, such as 1e-5.", _WORKLOAD)]
Constant = Annotated[
    bool, _option("No running kernel writes the weights, so they may be read early.", _WORKLOAD, "--constant")
]
Backward = Annotated[bool, _option("Also tune dA += dC @ B.T and dB += A.T @ dC.", _WORKLOAD, "--backward")]
SeqLen = Annotated[int | None, _option("Use only this much of the full-size buffers.", _MEMORY)]
SeqDims = Annotated[
    str | None, _option("What --seq-len truncates: m (the default), n, k, or several as in mn.", _MEMORY)
]
Pitch = Annotated[int | None, _option("From one stored row to the next.", _MEMORY)]
Stride = Annotated[int | None, _option("From one matrix of the batch to the next.", _MEMORY)]

_ROUTED = "Groups and experts"
Groups = Annotated[
    int | None, _option("The rows are sorted into this many groups, each with its own B.", _ROUTED)
]
Experts = Annotated[int | None, _option("A layer of this many experts, shaped TOKENSxHIDDENxINNER.", _ROUTED)]
Activation = Annotated[str | None, _option("silu (the default), gelu, gelu_tanh or clamped_silu.", _ROUTED)]
Interleaved = Annotated[bool, _option("The gate's rows alternate with up's.", _ROUTED, "--interleaved")]
Bias = Annotated[bool, _option("The experts have biases.", _ROUTED, "--bias")]
Routing = Annotated[
    str | None, _option("To time on: uniform (the default), skew:1.2, or a count for each group.", _ROUTED)
]

FORMATS = (
    "A table, JSON or trace of shapes; or a model's config.json, folder or name on the Hugging Face hub."
)
_MODEL = "Models"
Tokens = Annotated[str | None, _option("The values or ranges of M, as in 1,16,2048 or 1..4096.", _MODEL)]
Tp = Annotated[int, _option("Devices in tensor parallelism; the shapes are those of one.", _MODEL)]
Layers = Annotated[
    str, _option("fused: Q, K and V as one layer, as servers run them; separate: as in transformers.", _MODEL)
]
HiddenSize = Annotated[int | None, _option("For vLLM's configurations of experts.", _MODEL)]
TopK = Annotated[
    int | None, _option("For those, and for --experts: the experts that a token goes to.", _MODEL)
]
SkipBadRows = Annotated[bool, _option("Name bad rows, and go on without them.", _WORKLOAD, "--skip-bad-rows")]

Target = Annotated[str, _option("auto, cpu, cuda or cuda:N.", _SEARCH)]
Strategy = Annotated[
    str | None, _option("replay-trace, evolutionary, or auto (the default): evolutionary on Hopper.", _SEARCH)
]
Trials = Annotated[int | None, _option("For each workload, stored ones included. 64 unless --time.", _SEARCH)]
TrialsPerIter = Annotated[int | None, _option("Candidates in a batch.", _SEARCH)]
Time = Annotated[str | None, _option("Search time, such as 60s or 3m, for all the shapes together.", _SEARCH)]
Timeout = Annotated[
    str | None, _option("Limit for one candidate's run; by default it grows with the size.", _SEARCH)
]
Threads = Annotated[int | None, _option("Sampling threads.", _SEARCH)]
Seed = Annotated[int, _option("With replay-trace, the same seed gives the same candidates.", _SEARCH)]
Spaces = Annotated[list[str] | None, _option("Search this space only; may be repeated.", _SEARCH, "--space")]
Timing = Annotated[
    str | None,
    _option("in-context (the default): after another kernel, as in a model. Or back-to-back.", _SEARCH),
]
Baseline = Annotated[str | None, _option("On the CPU, the library to beat: numpy or pytorch.", _SEARCH)]
Retime = Annotated[bool, _option("Race finished shapes again.", _SEARCH, "--retime")]

_WHERE = "Other devices"
AllGpus = Annotated[bool, _option("Measure on every local GPU of the target's model.", _WHERE, "--all-gpus")]
Ray = Annotated[str | None, _option("Build and measure on this Ray cluster: HOST:PORT or auto.", _WHERE)]
Server = Annotated[
    str | None, _option("Submit to `metasched serve` at this URL, and follow the job.", _WHERE)
]

Db = Annotated[
    str | None, _option("A path or PostgreSQL URL. By default $METASCHED_DB, or your data folder.")
]
Json = Annotated[bool, _option("Print one JSON array; all else goes to stderr.", None, "--json")]
