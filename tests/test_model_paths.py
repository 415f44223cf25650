"""Resolution of GGUF file names to local directories and Hub repositories."""

import pytest

from cpullm_ipex.model_paths import resolve_model_path
from cpullm_ipex.plugin.checkpoints.memory_estimate import read_config


@pytest.mark.parametrize(
    ("name", "location", "file_name"),
    [
        ("x.gguf", ".", "x.gguf"),
        ("owner/repo/x.gguf", "owner/repo", "x.gguf"),
        ("owner/repo/a/b/x.GGUF", "owner/repo", "a/b/x.GGUF"),
        ("local/models/q4/x.gguf", "local/models/q4", "x.gguf"),
        ("./owner/repo/a/x.gguf", "./owner/repo/a", "x.gguf"),
        ("/owner/repo/a/x.gguf", "/owner/repo/a", "x.gguf"),
    ],
)
def test_resolve_model_path_splits_gguf_name(name, location, file_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local/models/q4").mkdir(parents=True)
    assert resolve_model_path(name) == (location, {"gguf_file": file_name})


@pytest.mark.parametrize("name", ["x.gguf", "./a/b/x.gguf", "local/models/q4/x.gguf", "a/b/c"])
def test_read_config_rejects_missing_local_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local/models/q4").mkdir(parents=True)
    with pytest.raises(FileNotFoundError):
        read_config(name, {})
