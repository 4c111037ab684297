"""Where transformers puts a checkpoint's tensors. It renames those of many models, such as Gemma 3."""

import copy
import re
from typing import Any, NamedTuple

import torch

# These say how to round activations and cached keys, which we leave in 16 bits.
_OF_ACTIVATIONS = ("input_", "output_", "activation_scale", "k_scale", "v_scale", "q_scale")


class Place(NamedTuple):
    module: str
    rearranged: bool  # transformers splits, joins or permutes the tensor on its way there


class Names:
    """Asks transformers' own rules, about a model that has no memory."""

    def __init__(self, stock: Any, config: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        with torch.device("meta"):
            self._model = stock(copy.deepcopy(config))
        rules, self._state = get_model_conversion_mapping(self._model), self._model.state_dict()
        self._renamings = [each for each in rules if isinstance(each, WeightRenaming)]
        self._converters = [each for each in rules if isinstance(each, WeightConverter)]

    def place(self, key: str) -> Place | None:
        """None if the model has no such tensor."""
        from transformers.core_model_loading import rename_source_key

        for rules in ((self._renamings, self._converters), ((), ())):  # a key may have the new name already
            renamed, converter = rename_source_key(key, *rules, self._model.base_model_prefix, self._state)
            if renamed in self._state:
                return Place(renamed.rpartition(".")[0], converter is not None)
        return None

    def is_unused(self, key: str) -> bool:
        """Such as the scales of activations, and layers that predict further tokens."""
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        suspect = key.rpartition(".")[2].startswith(_OF_ACTIVATIONS) or any(
            re.search(each, key) for each in ignored
        )
        return suspect and self.place(key) is None
