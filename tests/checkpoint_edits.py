"""Modify a saved checkpoint."""

import json

from safetensors.torch import load, save


def edit_tensors(directory, edit, file_name="model.safetensors"):
    """Overwrite the file in place, as `cp` does, with the dict that `edit` returns."""
    path = directory / file_name
    path.write_bytes(save(edit(load(path.read_bytes())), {"format": "pt"}))


def remove_tensors(directory, substring, file_name="model.safetensors"):
    edit_tensors(
        directory,
        lambda tensors: {name: value for name, value in tensors.items() if substring not in name},
        file_name,
    )


def negate_tensors(directory, file_name="model.safetensors"):
    edit_tensors(
        directory, lambda tensors: {name: -value for name, value in tensors.items()}, file_name
    )


def update_config(directory, **settings):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
