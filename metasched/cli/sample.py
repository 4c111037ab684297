"""`metasched sample`."""

from typing import Annotated, Any

import typer

from metasched.cli import options as opt
from metasched.cli.output import decisions_text, note, print_json, print_table
from metasched.cli.workloads import workload_from, workload_options
from metasched.errors import BuildError
from metasched.hardware import resolve_target, usable_cpus
from metasched.records import Decisions
from metasched.target import Target
from metasched.tuning.options import REPLAY_TRACE, strategy_name
from metasched.workload import Workload


def sample(
    context: typer.Context,
    shape: Annotated[str, typer.Argument(metavar="MxNxK")],
    dtype: opt.DType = None,
    out_dtype: opt.OutDType = None,
    layout: opt.Layout = None,
    batch: opt.Batch = None,
    epilogue: opt.Epilogue = None,
    precision: opt.Precision = None,
    weights: opt.Weights = None,
    scaling: opt.Scaling = None,
    accumulate: opt.Accumulate = False,
    invariant: opt.Invariant = False,
    gate: opt.Gate = None,
    norm: opt.Norm = None,
    constant: opt.Constant = False,
    groups: opt.Groups = None,
    experts: opt.Experts = None,
    top_k: opt.TopK = None,
    activation: opt.Activation = None,
    interleaved: opt.Interleaved = False,
    bias: opt.Bias = False,
    routing: opt.Routing = None,
    target: Annotated[
        str, typer.Option(help="auto, cpu, cuda, or an architecture such as cuda:sm_90a.")
    ] = "auto",
    strategy: Annotated[str | None, typer.Option(help="replay-trace (the default) or evolutionary.")] = None,
    count: Annotated[int, typer.Option("--count", "--trials", "-n", min=1, help="Candidates to draw.")] = 8,
    threads: opt.Threads = None,
    seed: opt.Seed = 0,
    spaces: opt.Spaces = None,
    compile_them: Annotated[bool, typer.Option("--compile", help="Compile each; no GPU is needed.")] = False,
    show_trace: Annotated[bool, typer.Option("--trace", help="Print each trace.")] = False,
    json: opt.Json = False,
) -> None:
    """Print the candidates that a strategy would try, without running them."""
    workload = workload_from(shape, workload_options(context.params))
    strategy, device = strategy_name(strategy or REPLAY_TRACE), resolve_target(target, allow_absent=True)

    import metasched

    candidates = metasched.sample(
        workload, device, count, strategy=strategy, seed=seed, threads=threads, spaces=spaces or None
    )
    if len(candidates) < count:
        note(f"the design space is exhausted after {len(candidates)} candidates")
    found: list[dict[str, Any]] = [
        {
            "workload": workload.describe(),
            "target": str(device),
            "name": each.space.kernel_name(workload, each.decisions),
            "space": each.space.name,
            "decisions": dict(each.decisions),
            **({"trace": "\n".join(each.schedule.trace.as_python())} if show_trace else {}),
        }
        for each in candidates
    ]
    if compile_them:
        outcomes = _compile(workload, device, [(each.space.name, each.decisions) for each in candidates])
        found = [each | outcome for each, outcome in zip(found, outcomes, strict=True)]

    if json:
        print_json(found)
    else:
        columns = ["name", "space", *(["status", "bytes"] if compile_them else [])]
        rows = ([*(each[name] for name in columns), decisions_text(each["decisions"])] for each in found)
        print_table([*columns, "decisions"], rows, numeric=["bytes"])
        for each in found if show_trace else ():
            print(f"\n# {each['name']}\n{each['trace']}")
    if errors := [each["error"] for each in found if each.get("error")]:
        raise BuildError(f"{len(errors)} of {len(found)} candidates did not compile; the first: {errors[0]}")


def _compile(
    workload: Workload, target: Target, kernels: list[tuple[str, Decisions]]
) -> list[dict[str, Any]]:
    from metasched.workers.builder_pool import BuilderPool

    outcomes: list[dict[str, Any]] = []
    with BuilderPool(usable_cpus()) as builders:
        for build in [builders.submit(workload, target, *kernel) for kernel in kernels]:
            try:
                outcomes.append({"status": "ok", "bytes": len(build.result().binary), "error": None})
            except BuildError as error:
                outcomes.append({"status": "build_error", "bytes": 0, "error": str(error)})
    return outcomes
