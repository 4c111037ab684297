"""What the tests of the compile backend share."""

import torch
from torch.nn import functional

close = {"rtol": 1e-4, "atol": 1e-4}


def compiled(function, db=None, dynamic=False, **options):
    return torch.compile(
        function, backend="metasched", fullgraph=True, dynamic=dynamic, options={"db": db, **options}
    )


def linear(x, w, bias=None):
    return functional.linear(x, w, bias)


# Of x [2,4,K], a weight, a bias, and a tensor like the result.
