"""Run the kernels on tensors that are adjacent to inaccessible pages."""

import pytest
from support import needs_kernels, run_python


@needs_kernels
@pytest.mark.parametrize("target", ["neon", "avx2", "avx512"])
def test_kernels_stay_in_bounds_and_overrun_is_detected(target):
    result = run_python(f"import guard_pages; guard_pages.main({target!r})")
    # The script ends with a deliberate overrun, which must raise SIGSEGV (11).
    assert result.stdout.split() == ["in-bounds", "11"]
