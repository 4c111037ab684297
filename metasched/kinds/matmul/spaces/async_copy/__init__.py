"""sm_80 and later: a `cp.async` pipeline that feeds `mma.sync`, or plain multiply-adds."""

from metasched.kinds.matmul.spaces.async_copy.space import AsyncFma, AsyncMma

__all__ = ["AsyncFma", "AsyncMma"]
