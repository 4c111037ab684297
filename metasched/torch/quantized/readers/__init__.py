"""One reader for each format of checkpoint. Each turns a layer's tensors into a packed weight."""

from collections.abc import Callable, Mapping
from typing import Any

from metasched.errors import InputError
from metasched.torch.quantized.readers.awq import Awq
from metasched.torch.quantized.readers.common import Reader
from metasched.torch.quantized.readers.compressed_tensors import CompressedTensors
from metasched.torch.quantized.readers.fp8 import Fp8
from metasched.torch.quantized.readers.gptq import Gptq
from metasched.torch.quantized.readers.modelopt import ModelOpt
from metasched.torch.quantized.readers.mxfp4 import Mxfp4

__all__ = ["Reader", "reader_for"]

# By `quant_method`. Each takes the checkpoint's `quantization_config`, and refuses what it cannot read.
_READERS: dict[str, Callable[[Mapping[str, Any]], Reader]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}


def reader_for(scheme: Mapping[str, Any]) -> Reader:
    method = str(scheme.get("quant_method", "modelopt" if "quant_algo" in scheme else None)).lower()
    if method not in _READERS:
        raise InputError(
            f"the quantisation method {method} is not supported; these are: {', '.join(_READERS)}"
        )
    return _READERS[method](scheme)
