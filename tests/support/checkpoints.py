"""Turns a folder that transformers saved into a quantised checkpoint."""

import json

from safetensors.torch import save_file


def rewrite_checkpoint(folder, state, scheme):
    # Tensors that were read from the old file still map it, so it is replaced and not overwritten.
    save_file(state, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
