"""The engine's thread count when OpenMP's environment variables pin the server's main thread."""

import re

from servers import start_server, wait_until

from cpullm_ipex.ops.hardware import host


def test_restarted_engine_uses_all_cores_under_omp_proc_bind(tiny):
    def get_core_limits():
        return re.findall(r"Using \d+ threads; .* allows (\d+)\.", server.log)

    with start_server(tiny, env={"OMP_PROC_BIND": "true"}) as server:
        server.engine.kill()
        wait_until(lambda: len(get_core_limits()) == 2)
        assert get_core_limits() == [str(host.get_usable_core_count())] * 2
