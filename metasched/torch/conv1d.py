"""transformers' `Conv1D`, the linear layer of GPT-2. This is imported only where transformers is."""

import torch
from transformers.pytorch_utils import Conv1D

from metasched.dispatch.torch_routing import linear

__all__ = ["Conv1D", "TunedConv1D"]


class TunedConv1D(Conv1D):  # type: ignore[misc]
    """To `Conv1D` what `TunedLinear` is to `Linear`."""

    db: str | None = None
    _plan = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._plan is None:
            return linear(x, self.weight.t(), self.bias, self.db)
        y = self._plan.product(self, x)
        return super().forward(x) if y is None else y
