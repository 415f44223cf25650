import pytest
import torch
from hypothesis import HealthCheck, settings

from cpullm_ipex.engine.program.step_program import StepProgram
from cpullm_ipex.plugin.fallback import warn_once
from cpullm_ipex.plugin.modules import replacements

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _reset_global_state(monkeypatch):
    monkeypatch.setattr(
        replacements, "MIN_FLOAT32_WEIGHT_NUMEL", 0
    )  # or tiny models would stay on torch's ops
    torch.manual_seed(0)
    warn_once.cache_clear()


class RecordedSteps(list):
    def __init__(self):
        self.runners = []

    def clear(self):
        super().clear()
        self.runners.clear()


@pytest.fixture
def steps(monkeypatch):
    """The `ModelInput` of each step since the list was cleared, and the program that ran it."""
    recorded, run = RecordedSteps(), StepProgram.run

    def run_and_record(self, model_input):
        recorded.append(model_input)
        recorded.runners.append(self)
        return run(self, model_input)

    monkeypatch.setattr(StepProgram, "run", run_and_record)
    return recorded


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The directory of a tiny model with a real tokenizer."""
    from servers import save_with_tokenizer
    from support import build_tiny_model

    return save_with_tokenizer(tmp_path_factory.mktemp("tiny"), build_tiny_model(vocab_size=49152))


@pytest.fixture(scope="session")
def server():
    """One server on a real model, for every test that needs no flags of its own."""
    from servers import start_server
    from support import SMALL_MODEL_NAME

    with start_server(SMALL_MODEL_NAME, "--dtype", "float32") as server:
        assert 200 in server.health_seen, server.log
        yield server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Give xdist one group per file, and one for all the files that use `server`.

    The directories with the slowest files go first, so that both workers finish together.
    """
    if not config.pluginmanager.hasplugin("xdist"):
        return
    server_files = {item.path for item in items if "server" in item.fixturenames}
    for item in items:
        name = "server" if item.path in server_files else item.path.stem
        item.add_marker(pytest.mark.xdist_group(name))
    slow_directories = {"serving", "distributed", "offline", "cli"}
    items.sort(key=lambda item: slow_directories.isdisjoint(item.path.parts))
