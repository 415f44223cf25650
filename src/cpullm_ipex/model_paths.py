"""Resolve model names and format loading errors. This module does not import torch."""

import os
import re

_HUB_FILE = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)/(?P<file>.+)")
_HUB_ERRORS = {
    "GatedRepoError": "the model is gated: request access on its Hub page and set HF_TOKEN",
    "RepositoryNotFoundError": (
        "no directory or Hub model has that name; a private model requires HF_TOKEN"
    ),
    "RevisionNotFoundError": "the Hub has no such revision of the model",
    "LocalEntryNotFoundError": "no directory has that name, and the Hub cannot be reached",
}


def resolve_model_path(name_or_path: str | os.PathLike[str]) -> tuple[str, dict[str, str]]:
    """Return the directory or Hub repository, and the `gguf_file` keyword for a GGUF file.

    `owner/repository/path/file.gguf` is a Hub file unless its directory exists locally.
    """
    name = os.fspath(name_or_path)
    if not name.lower().endswith(".gguf"):
        return name, {}
    directory, file_name = os.path.split(name)
    if not os.path.isdir(directory) and (match := _HUB_FILE.fullmatch(name)):
        return match["repository"], {"gguf_file": match["file"]}
    return directory or os.curdir, {"gguf_file": file_name}


def format_load_error(error: BaseException) -> str:
    """Return a one-line reason for a loading error. The Hub's own messages span many lines."""
    causes: list[BaseException] = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    for error_name, message in _HUB_ERRORS.items():
        if any(type(cause).__name__ == error_name for cause in causes):
            return message
    if "trust_remote_code" in str(error):
        return "the model includes custom code, which requires --trust-remote-code"
    return " ".join(str(error).split()) or type(error).__name__
