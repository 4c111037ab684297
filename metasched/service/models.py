"""The bodies of requests and answers, from which the OpenAPI description is made."""

from collections import Counter
from dataclasses import MISSING, fields
from datetime import datetime
from typing import Annotated, Any, Literal, Self, get_type_hints

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, create_model, field_validator

from metasched.database.job_records import DeviceStatus, JobRecord, State
from metasched.durations import parse_seconds
from metasched.errors import InputError
from metasched.service.settings import Limits
from metasched.tuning.options import SearchOptions, strategy_name
from metasched.workload import KINDS, Experts, GroupedMatmul, Matmul, Workload
from metasched.workload.kinds import kind_with

Json = dict[str, Any]


class _Exact(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", str_max_length=200)

    @field_validator("*", mode="before")
    @classmethod
    def _whole(cls, value: Any) -> Any:
        """To JSON, 512.0 is an integer."""
        return int(value) if isinstance(value, float) and value.is_integer() else value


def _request_for(kind: Any, summary: str) -> Any:
    """The fields of the class, which checks their values. A dtype is given by its name."""
    hints = get_type_hints(kind)
    own: dict[str, Any] = {
        each.name: (
            (str | None if hints[each.name] is Any else hints[each.name]),
            ... if each.default is MISSING else each.default,
        )
        for each in fields(kind)
    }
    own["kind"] = Literal[kind.kind], kind.kind
    model = create_model(
        kind.__name__,
        __base__=_Exact,
        __doc__=f"{summary}, as `metasched.{kind.__name__}` takes it.",
        **own,
        count=(int, Field(1, ge=1, le=2**40, description="Its weight when workloads share `time`.")),
    )
    return Annotated[model, Tag(kind.__name__)]


SERVED = {each.kind: each.__name__ for each in (Matmul, GroupedMatmul, Experts)}


def _class_named(value: Any) -> str | None:
    given = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return SERVED.get(str(given.get("kind", kind_with(given).kind)))


WorkloadRequest: Any = Annotated[
    _request_for(Matmul, "C[M,N] = epilogue(A[M,K] @ B[K,N])")
    | _request_for(GroupedMatmul, "A product whose rows are sorted by group")
    | _request_for(Experts, "A mixture-of-experts layer"),
    Discriminator(
        _class_named,
        custom_error_type="kind",
        custom_error_message=f"kind must be one of {', '.join(map(repr, SERVED))}",
    ),
]


class JobRequest(_Exact):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"workloads": [{"m": 512, "n": 512, "k": 512}], "trials": 8}]}
    )

    workloads: list[WorkloadRequest] = Field(min_length=1, fail_fast=True)
    target: str = Field("auto", description="auto, cpu, cuda, cuda:N, sm_90a, or words of a model's name.")
    trials: int | None = Field(None, description="For each workload, stored ones included. 64 unless `time`.")
    time: float | str | None = Field(None, description="For all the workloads: seconds, or as in `3m`.")
    timeout: float | str | None = Field(None, description="For one candidate's run.")
    strategy: str | None = None
    seed: int = 0
    trials_per_iter: int | None = None
    timing: str | None = None
    baseline: str | None = None
    race_again: bool | None = None
    threads: int | None = None
    spaces: list[str] | None = Field(None, min_length=1, fail_fast=True)

    def normalised(self, limits: Limits) -> Json:
        """Equal for all requests that ask for the same work."""
        if len(self.workloads) > limits.workloads:
            raise InputError(
                f"a job may have {limits.workloads} workloads, not {len(self.workloads)}; split it"
            )
        if self.trials is not None and self.trials > limits.trials:
            raise InputError(f"a workload may have {limits.trials} trials on this server, not {self.trials}")
        counts: Counter[Workload] = Counter()
        for position, each in enumerate(self.workloads):
            try:
                given = each.model_dump(exclude={"count"}, exclude_unset=True)
                counts[KINDS[each.kind].from_description(given)] += each.count
            except InputError as error:
                raise InputError(f"workloads.{position}: {error}") from None
        settings = self.model_dump(exclude={"workloads", "target", "timeout"})
        settings |= {
            "trials": min(SearchOptions.checked(**settings).trials, limits.trials),
            "strategy": strategy_name(self.strategy),
            "time": _seconds("time", self.time),
            "timeout": _seconds("timeout", self.timeout),
            "spaces": self.spaces and list(dict.fromkeys(self.spaces)),
        }
        workloads = [
            {"workload": each.describe(defaults=False), "count": count} for each, count in counts.items()
        ]
        return {"workloads": workloads} | {
            name: value for name, value in settings.items() if value is not None
        }


def _seconds(name: str, value: float | str | None) -> float | None:
    return (seconds := parse_seconds(name, value)) and float(seconds)


class Problem(BaseModel):
    detail: str = Field(description="The cause and the remedy.")


class Timing(BaseModel):
    name: str
    seconds: float


class Trial(BaseModel):
    """What `metasched db list --json` and `db best --json` print."""

    model_config = ConfigDict(extra="allow")

    id: int
    workload: Json
    target: str
    status: str
    seconds: float | None
    space: str
    decisions: dict[str, int]
    baseline: Timing | None


class Progress(BaseModel):
    """Of the workload in hand. Times are screening times."""

    workload: Json
    phase: Literal["sampling", "measuring", "racing"]
    trials: int
    failures: int
    best_seconds: float | None
    baseline: Timing | None
    recent: list[Trial] = Field(description="Its latest trials, each with its `number` among them all.")


class Job(BaseModel):
    id: int
    state: State
    version: int = Field(description="Rises with every change. Pass it as `after` to wait for the next.")
    target: str
    device: Json | None = Field(description="The model that it runs on, from its first start.")
    cancelling: bool
    attempts: int
    elapsed: float = Field(description="Seconds of running, as of the last heartbeat.")
    progress: Progress | None
    error: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    request: Json | None = Field(description="Normalised. Left out of lists.")
    results: list[Json] | None = Field(description="What `metasched tune --json` prints. Left out of lists.")

    @classmethod
    def of(cls, job: JobRecord, **more: Any) -> Self:
        return cls.model_validate(vars(job) | {"device": job.device and job.device.describe()} | more)


class SubmittedJob(Job):
    shared: bool = Field(description="An equal request had started this job.")


class Device(BaseModel):
    host: str
    name: str
    target: str
    job: int | None = Field(description="The job that holds it.")
    unseen_seconds: float = Field(description="A running server reports its devices every minute.")

    @classmethod
    def of(cls, device: DeviceStatus) -> Self:
        return cls.model_validate(vars(device) | {"target": str(device.target), "job": device.job_id})
