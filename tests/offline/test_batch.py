"""The batch command over a fake engine: its input, lock, output file and summary."""

import contextlib
import errno
import json
import os
import resource
import shutil
import tracemalloc
from pathlib import Path

import fake_service
import pytest

from cpullm_ipex.cli.main import main
from cpullm_ipex.offline.batch import open_batch
from cpullm_ipex.options import ChatOptions
from cpullm_ipex.serving import service
from cpullm_ipex.serving.processing.input_processor import InputProcessor
from cpullm_ipex.serving.protocol import EngineReady, ErrorOutput

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "0.2.0"


@pytest.fixture(scope="module")
def tokenizer():
    return fake_service.build_tokenizer()


@pytest.fixture(scope="module")
def input_processor(tokenizer):
    engine_info = EngineReady("generate", len(tokenizer), 4096, "", (tokenizer.eos_token_id,))
    return InputProcessor(tokenizer, engine_info, ChatOptions(fake_service.TEMPLATE))


@pytest.fixture
def engine(tokenizer, input_processor, monkeypatch):
    """The fake engine behind the command. `on_start` runs while a real model would load."""
    engine = fake_service.FakeSupervisor(tokenizer)
    engine.scripted_output, engine.on_start = "answer", lambda: None

    @contextlib.asynccontextmanager
    async def start_fake_service(engine_options, chat_options, service_options):
        engine.on_start()
        yield service.Service(service_options, input_processor, engine)

    monkeypatch.setattr(service, "start_service", start_fake_service)
    return engine


def format_requests(count, prompt="a"):
    request = {"url": "/v1/completions", "body": {"model": "m", "prompt": prompt}}
    return "".join(json.dumps({"custom_id": f"r{i}"} | request) + "\n" for i in range(count))


@pytest.fixture
def input_path(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(format_requests(3))
    return path


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.jsonl"


def run_batch(input_path, output_path):
    main(["batch", str(input_path), "-o", str(output_path)])


def read_records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_answered_ids(path):
    return sorted(record["custom_id"] for record in read_records(path) if record["response"])


def call_before_submit(engine, callback):
    """`callback` receives the number of requests submitted earlier, including failed attempts."""
    submit, attempts = engine.submit_request, []

    def submit_with_callback(request, inbox):
        attempts.append(request)
        callback(len(attempts) - 1)
        submit(request, inbox)

    engine.submit_request = submit_with_callback


def test_batch_reads_pipe(engine, output_path, capsys):
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "w") as pipe:
        pipe.write(format_requests(3))
    with open(read_descriptor):
        run_batch(f"/dev/fd/{read_descriptor}", output_path)
    assert read_answered_ids(output_path) == ["r0", "r1", "r2"]
    assert capsys.readouterr().out.startswith("3 answered and 0 failed")
    assert list(output_path.parent.iterdir()) == [output_path]


def test_batch_ignores_input_edit_during_run(engine, input_path, output_path):
    engine.on_start = lambda: input_path.write_text(format_requests(1, "edited"))
    run_batch(input_path, output_path)
    assert read_answered_ids(output_path) == ["r0", "r1", "r2"]


def test_batch_refuses_locked_output(engine, input_path, output_path):
    (symlink := output_path.with_name("link")).symlink_to(output_path)

    def start_second_run(_=None):
        for path in (output_path, symlink):
            with pytest.raises(SystemExit, match="locked by another batch"):
                run_batch(input_path, path)

    engine.on_start = start_second_run
    call_before_submit(engine, start_second_run)
    run_batch(input_path, output_path)
    assert read_answered_ids(output_path) == ["r0", "r1", "r2"]


@pytest.mark.parametrize(
    ("edit", "kept_count"),
    [
        pytest.param(lambda data: data[:-40], 2, id="truncated"),
        pytest.param(lambda data: data[:-40] + b"\n", 2, id="truncated-then-newline"),
        pytest.param(lambda data: data + b'{"i\r\n\r\n', 3, id="truncated-id"),
        pytest.param(lambda data: data[:60] + b"\n" + data, 3, id="truncated-first-line"),
        pytest.param(lambda data: b"\xef\xbb\xbf" + data, 3, id="bom"),
        pytest.param(lambda data: data.replace(b"\n", b"\r\n"), 3, id="crlf"),
        pytest.param(lambda data: b"\n" + data.replace(b"\n", b" \n\t\n"), 3, id="blank-lines"),
        pytest.param(lambda data: data.rstrip(), 3, id="no-final-newline"),
        pytest.param(lambda data: data * 2, 3, id="duplicates"),
    ],
)
def test_batch_resumes_edited_output(edit, kept_count, engine, input_path, output_path, capsys):
    run_batch(input_path, output_path)
    original = output_path.read_bytes()
    output_path.write_bytes(edit(original))
    input_path.write_text(format_requests(4))
    engine.submitted_requests.clear()
    run_batch(input_path, output_path)
    assert output_path.read_bytes().startswith(b"".join(original.splitlines(True)[:kept_count]))
    assert read_answered_ids(output_path) == ["r0", "r1", "r2", "r3"]
    assert len(engine.submitted_requests) == 4 - kept_count
    assert capsys.readouterr().out.splitlines()[-1].startswith("4 answered and 0 failed")


def test_batch_summary_matches_output_after_bad_line_removal(
    engine, input_path, output_path, capsys
):
    for text, failed_count in ((format_requests(3) + "{", 1), (format_requests(3), 0)):
        input_path.write_text(text)
        run_batch(input_path, output_path)
        assert capsys.readouterr().out.startswith(f"3 answered and {failed_count} failed")
        assert len(read_records(output_path)) == 3 + failed_count


@pytest.mark.parametrize("modify", [Path.unlink, lambda path: os.truncate(path, 0)])
def test_batch_reports_output_modified_during_run(modify, engine, input_path, output_path):
    input_path.write_text(format_requests(200))
    call_before_submit(engine, lambda index: index == 199 and modify(output_path))
    with pytest.raises(SystemExit, match=r"another program modified .*out\.jsonl"):
        run_batch(input_path, output_path)


@pytest.mark.parametrize("free_bytes", [-100, 700], ids=["compaction", "append"])
def test_batch_write_error_leaves_resumable_output(free_bytes, engine, input_path, output_path):
    run_batch(input_path, output_path)
    original = output_path.read_bytes()
    input_path.write_text(format_requests(8))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        open(os.devnull, "w") as null,
        contextlib.redirect_stderr(null),  # pytest's capture file is subject to the limit too
    ):
        size_limit = len(original) + free_bytes
        engine.on_start = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
        try:
            with pytest.raises(SystemExit, match=os.strerror(errno.EFBIG)):
                run_batch(input_path, output_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(output_path.parent.iterdir()) == [input_path, output_path]
    engine.on_start = lambda: None
    run_batch(input_path, output_path)
    assert output_path.read_bytes().startswith(original)
    assert read_answered_ids(output_path) == [f"r{index}" for index in range(8)]


class PanicException(BaseException):
    """Like the exception that PyO3 raises for a Rust panic."""


@pytest.mark.parametrize("error_type", [KeyError, PanicException])
def test_batch_isolates_unexpected_exception(error_type, engine, input_path, output_path, capsys):
    def fail_second_request(index):
        if index == 1:
            raise error_type("injected")

    call_before_submit(engine, fail_second_request)
    run_batch(input_path, output_path)
    [error] = [record["error"] for record in read_records(output_path) if record["error"]]
    assert error["code"] == "server_error"
    assert error_type.__name__ in error["message"]
    assert len(read_answered_ids(output_path)) == 2
    assert capsys.readouterr().out.startswith("2 answered and 1 failed")


def test_batch_stops_when_engine_is_lost(engine, input_path, output_path):
    engine.submit_request = lambda request, inbox: inbox.put_nowait(
        ErrorOutput(request.id, "no engine", 503)
    )
    with pytest.raises(SystemExit, match="cpullm-ipex: no engine"):
        run_batch(input_path, output_path)
    assert read_records(output_path) == []


def test_batch_memory_is_independent_of_input_text(input_path, output_path):
    input_path.write_text(format_requests(200, "a" * 50_000))
    tracemalloc.start()
    try:
        with open_batch(input_path, output_path) as batch:
            peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert batch.num_lines == 200
    assert peak_bytes < input_path.stat().st_size / 4


def test_batch_resumes_stored_output(engine, output_path, capsys):
    stored = Path(shutil.copy(STORED_DIRECTORY / "batch_output.jsonl", output_path)).read_bytes()
    *complete_lines, truncated_line = stored.splitlines(keepends=True)
    answers = [line for line in complete_lines if json.loads(line)["response"]]
    assert (len(complete_lines), len(answers), len(truncated_line)) == (5, 3, 150)
    run_batch(STORED_DIRECTORY / "batch_input.jsonl", output_path)
    assert output_path.read_bytes().startswith(b"".join(answers))
    expected = json.loads((STORED_DIRECTORY / "expected.json").read_text())["batch_custom_ids"]
    actual = [(record["id"], record["custom_id"]) for record in read_records(output_path)]
    assert sorted(actual) == sorted(expected.items())
    assert len(engine.submitted_requests) == 3
    assert capsys.readouterr().out.startswith("6 answered and 2 failed")
