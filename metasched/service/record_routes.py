"""The stored records, as `metasched db` prints them."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query

from metasched.database import Database
from metasched.runtime.bundle import describe_tuned
from metasched.service.models import Trial
from metasched.service.paging import Paged
from metasched.sources.database import tuned_of


@dataclass
class _Filters:
    target: Annotated[str | None, Query(description="cpu, cuda, sm_90a, or part of a model's name.")] = None
    kind: str | None = None
    m: int | None = None
    n: int | None = None
    k: int | None = None
    batch: int | None = None
    dtype: str | None = None
    out_dtype: str | None = None
    layout: str | None = None


Filters = Annotated[_Filters, Depends()]


def record_routes(database: Database) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["records"])

    @router.get("/best", response_model=list[Trial])
    def best_records(filters: Filters, page: Paged) -> Any:
        """The best generated kernel for each workload and target."""
        return [record.to_json() for record in page.of(partial(database.best_records, **vars(filters)))]

    @router.get("/kernels")
    def list_kernels(filters: Filters, page: Paged) -> list[dict[str, Any]]:
        """What a client needs to choose and build each best kernel, as the entries of a bundle's manifest.

        TIR functions are left out, because their descriptions hold code. So a page may be short.
        """
        records = page.of(partial(database.best_records, **vars(filters)))
        return [
            describe_tuned(tuned_of(database, best)) for best in records if not best.workload.carries_code
        ]

    @router.get("/trials", response_model=list[Trial])
    def list_trials(
        filters: Filters,
        page: Paged,
        status: Annotated[str | None, Query(description="ok, failed, or one kind of failure.")] = None,
        space: str | None = None,
    ) -> Any:
        """Every trial, failures included, oldest first."""
        fetch = partial(database.trials, status=status, space=space, **vars(filters))
        return [record.to_json() for record in page.of(fetch)]

    return router
