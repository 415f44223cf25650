import pytest

from cpullm_ipex.distributed import group
from cpullm_ipex.ops.jit import disk_cache

WORKING_BINDING = """
from torch.distributed import Backend, ProcessGroupGloo
Backend.register_backend("ccl", lambda *a: ProcessGroupGloo(*a), devices=["cpu"])
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [(WORKING_BINDING, True), ("import os; os.abort()", False), (None, False)],
    ids=["works", "aborts", "absent"],
)
def test_ccl_binding_is_used_only_if_probe_passes(source, expected, tmp_path, monkeypatch):
    if source:
        (tmp_path / f"{group.CCL_PACKAGE}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(disk_cache, "get_cache_directory", lambda: None)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert group._has_ccl() == expected
