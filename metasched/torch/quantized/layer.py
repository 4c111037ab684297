"""The layer that holds packed weights."""

from typing import Any

import torch

from metasched.dispatch.selection import warn_once
from metasched.errors import InputError
from metasched.quantization import PackedWeight
from metasched.runtime.torch_state import any_autocast
from metasched.torch.quantized.layer_weight import LayerWeight
from metasched.torch.quantized.operator import eagerly, packed_linear
from metasched.torch.searching import lasting_location


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """`x @ weight.T + bias`. With `order`, the weight's column `j` meets the input's column `order[j]`.

    `scaling` is None, or says how its input is rounded to fp8.
    """

    scaling: str | None
    decoded: Any

    def __init__(self, weight: PackedWeight, bias: Any = None, order: Any = None, db: Any = None) -> None:
        super().__init__()
        self.register_parameter(
            "bias", None if bias is None else torch.nn.Parameter(bias, bias.requires_grad)
        )
        dtype = torch.get_default_dtype() if bias is None else bias.dtype
        self._hold(weight, order, dtype, lasting_location(db))

    def _hold(self, weight: PackedWeight, order: Any, dtype: Any, db: str | None) -> None:
        self.format, (self.out_features, self.in_features), self.db = weight.format, weight.shape, db
        self.scaling = None
        # The name holds the packing's version, so a state dict never loads into a layer of another.
        self.register_buffer("packed_v1", torch.as_tensor(weight.data))
        self.register_buffer("order", order)
        # Empty unless a model computes with `weight` itself. As a buffer it follows the model's dtype.
        self.register_buffer("decoded", self.packed_v1.new_empty(0, dtype=dtype), persistent=False)

    @property
    def weight(self) -> Any:
        """A `PackedWeight`, which a model may also use as it would a `Linear`'s."""
        if torch.compiler.is_compiling():  # a graph that reads only the dtype drops the decoding
            return self.decoded if self.decoded.numel() else self._decode()
        shape = self.out_features, self.in_features
        return LayerWeight(self.format, shape, self.packed_v1, dtype=self.decoded.dtype, dense=self._dense)

    def _decode(self) -> Any:
        sizes = self.out_features, self.in_features
        weight = torch.ops.metasched.dequantize(self.packed_v1, self.format, *sizes, self.decoded.dtype)
        return weight if self.order is None else weight[:, self.order.argsort()]

    def _dense(self) -> Any:
        """Decoding runs on the host, so its result is kept."""
        if not self.decoded.numel():
            message = f"the weight of {self!r} is used as a tensor, so a decoded copy is kept"
            warn_once((message,), message)
            with torch.inference_mode(False):
                self.decoded = self._decode()
        return self.decoded

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        if self.decoded.numel():
            self.decoded.copy_(self._decode())

    @property
    def scheme(self) -> str:
        """The operator's `format`."""
        return f"{self.format}+{self.scaling}" if self.scaling else str(self.format)

    def forward(self, x: Any) -> Any:
        if x.shape[-1] != self.in_features:
            raise InputError(f"the input has {x.shape[-1]} features, and the layer takes {self.in_features}")
        buffers = self._buffers  # an attribute of a module takes a microsecond to find
        if (order := buffers["order"]) is not None:
            x = x.index_select(-1, order)
        compiling = torch.compiler.is_compiling()
        if (
            x.dtype is torch.float32
            and (compiling or any_autocast())  # quicker than asking for the device's
            and torch.is_autocast_enabled(x.device.type)
        ):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        arguments = buffers["packed_v1"], self.bias, self.scheme, self.out_features, self.db
        if not compiling:
            return eagerly(x, *arguments)
        # A graph then has the form of a dense layer's, which the fusions know.
        return packed_linear(x.reshape(-1, x.shape[-1]), *arguments).view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return (
            f"{sizes}, bias={self.bias is not None}, weights={self.format}"
            + f", scaling={self.scaling}" * bool(self.scaling)
        )


def make_quantized(layer: Any, weight: PackedWeight, order: Any, db: str | None) -> None:
    """A `Linear` or `Conv1D` changes class in place, so its bias, its hooks and references to it stay."""
    dtype, layer._parameters = layer.weight.dtype, {"bias": layer.bias}
    layer._buffers, layer.__class__ = dict(layer._buffers), QuantizedLinear
    vars(layer).pop("_plan", None)
    layer._hold(weight, order, dtype, db)
