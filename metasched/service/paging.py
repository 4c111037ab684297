"""Pages of a listing, joined by `Link` headers."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query, Request, Response

from metasched.database.job_queue import MAX_ID
from metasched.service.settings import PAGE_LIMIT

T = TypeVar("T", bound=Any)


class Page:
    def __init__(
        self,
        request: Request,
        response: Response,
        limit: Annotated[int, Query(ge=1, le=PAGE_LIMIT)] = 100,
        after: Annotated[int | None, Query(ge=1, le=MAX_ID, description="The last `id` received.")] = None,
    ) -> None:
        self._request, self._response, self._limit, self._after = request, response, limit, after

    def of(self, fetch: Callable[..., list[T]]) -> list[T]:
        """`fetch` takes `after` and `limit`. One item more tells whether another page follows."""
        found = fetch(after=self._after, limit=self._limit + 1)
        if len(found) > self._limit:
            following = self._request.url.include_query_params(after=found[self._limit - 1].id)
            self._response.headers["Link"] = f'<{following}>; rel="next"'
        return found[: self._limit]


Paged = Annotated[Page, Depends()]
