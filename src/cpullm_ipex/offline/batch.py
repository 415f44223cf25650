"""Run a file of requests in OpenAI's batch format. The output is also the record of progress."""

import asyncio
import contextlib
import hashlib
import json
import logging
import shutil
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple

from tqdm import tqdm

from ..serving.api.routes import ENDPOINTS
from ..serving.errors import ApiError
from ..serving.processing.schema import Body, Json
from ..serving.service import Service
from .batch_output import ID_PREFIX, BatchOutput, lock_output

logger = logging.getLogger("cpullm_ipex")

MAX_CONCURRENT_REQUESTS = 128


class BatchRequest(Body):
    custom_id: str
    method: Literal["POST"] = "POST"
    url: str
    body: Json


class InputLine(NamedTuple):
    id: str  # a hash of the text, so that it is stable when other lines are added or edited
    number: int
    text: str


def read_lines(file: IO[str]) -> Iterator[InputLine]:
    digest_counts: Counter[str] = Counter()
    file.seek(0)
    for line_number, line in enumerate(file, 1):
        if text := line.strip():
            digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:24]
            digest_counts[digest] += 1
            yield InputLine(f"{ID_PREFIX}{digest}_{digest_counts[digest]}", line_number, text)


def _parse_request(line: InputLine) -> BatchRequest:
    if any(character == "\0" or "\udc80" <= character <= "\udcff" for character in set(line.text)):
        raise ApiError(400, "the line is not UTF-8 text")
    return BatchRequest.parse(line.text)


@contextlib.contextmanager
def open_batch(input_path: Path, output_path: Path) -> Iterator["BatchJob"]:
    """Lock the output, spool the input, and validate both without modifying either.

    The input is read once, so it may be a pipe, and later edits to it have no effect.
    """
    with (
        lock_output(output_path) as output,
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape") as spool,
    ):
        with input_path.open(encoding="utf-8-sig", errors="surrogateescape") as input_file:
            shutil.copyfileobj(input_file, spool)
        job = BatchJob(spool, output)
        if not job.has_requests:
            raise ValueError(f"{input_path} contains no valid request; {job.first_error}")
        if job.has_unknown_responses:
            raise ValueError(
                f"{output_path} contains responses to other requests; use a different output path"
            )
        yield job


class BatchJob:
    def __init__(self, spool: IO[str], output: BatchOutput) -> None:
        self._spool, self.output = spool, output
        self._first_line_ids: dict[str, str] = {}  # custom_id -> line id
        self.model: str | None = None  # from the first request that specifies one
        self.first_error = "the file is empty"
        line_ids = set()
        for line in read_lines(spool):
            line_ids.add(line.id)
            try:
                request = _parse_request(line)
            except ApiError as error:
                if len(line_ids) == 1:
                    self.first_error = f"line {line.number}: {error}"
                continue
            self._first_line_ids.setdefault(request.custom_id, line.id)
            if self.model is None and isinstance(model_name := request.body.get("model"), str):
                self.model = model_name
        self.num_lines, self.has_requests = len(line_ids), bool(self._first_line_ids)
        self.has_unknown_responses = not output.answered_ids <= line_ids
        self.num_answered, self.num_failed = len(output.answered_ids), 0  # lines in the output

    @property
    def is_done(self) -> bool:
        return self.num_answered == self.num_lines

    async def run(self, service: Service) -> None:
        self.output.compact()
        answered_ids = self.output.answered_ids
        self.num_answered, self.num_failed = len(answered_ids), 0
        lines = (line for line in read_lines(self._spool) if line.id not in answered_ids)
        with (
            self.output.open_appender() as append_record,
            tqdm(total=self.num_lines, initial=self.num_answered, unit=" requests") as progress,
        ):

            async def process_lines() -> None:
                for line in lines:
                    record = await self._build_record(service, line)
                    append_record(json.dumps(record))
                    self.num_answered += not record["error"]
                    self.num_failed += bool(record["error"])
                    progress.update()

            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(MAX_CONCURRENT_REQUESTS):
                        tasks.create_task(process_lines())
            except ExceptionGroup as errors:  # a write error or a lost engine fails every task
                raise errors.exceptions[0] from None

    async def _build_record(self, service: Service, line: InputLine) -> Json:
        record: Json = {"id": line.id, "custom_id": None, "response": None, "error": None}
        try:
            request = _parse_request(line)
            record["custom_id"] = request.custom_id
            if self._first_line_ids[request.custom_id] != line.id:
                raise ApiError(400, "an earlier line has this custom_id")
            if not (endpoint := ENDPOINTS.get(request.url)):
                raise ApiError(404, f"url must be one of {', '.join(ENDPOINTS)}")
            if getattr(body := endpoint.body_type.parse(json.dumps(request.body)), "stream", False):
                raise ApiError(400, "stream cannot be used in a batch")
            response_body = await endpoint.handler(service, body)
        except ApiError as error:
            if error.status == 503:  # no engine is left, and every other line would fail too
                raise
            failure = error
        except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust extension is not an Exception
            error_name = type(error).__name__
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            logger.error("Line %d failed with %s:\n%s", line.number, error_name, frames)
            failure = ApiError(500, f"{error_name}: {error}")
        else:
            return record | {
                "response": {"status_code": 200, "request_id": line.id, "body": response_body}
            }
        code = failure.to_openai_body()["error"]["type"]
        return record | {"error": {"code": code, "message": f"line {line.number}: {failure}"}}
