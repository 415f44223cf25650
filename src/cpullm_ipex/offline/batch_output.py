"""The output file of a batch, which is also the record of its progress."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

ID_PREFIX = "batch_req_"
_RECORD_START = f'{{"id": "{ID_PREFIX}'


@contextlib.contextmanager
def lock_output(path: Path) -> Iterator["BatchOutput"]:
    """Yield the output file for exclusive use. The lock ends with the process."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a file")
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the output directory {path.parent} does not exist")
    lock_path = path.with_name(f".{path.name}.lock")
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise ValueError(f"{path} is locked by another batch that is still running") from None
    with lock:
        try:
            yield BatchOutput(path)
        finally:
            with contextlib.suppress(OSError):  # filelock retries on an unlinked inode
                lock_path.unlink()


class BatchOutput:
    def __init__(self, path: Path) -> None:
        """Validate `path` if it exists, without modifying it."""
        self._path = path
        record_ids = [record_id for record_id, _ in self._read_records()]
        self.answered_ids = set(filter(None, record_ids))  # by earlier runs
        self.has_stale_records = len(record_ids) > len(self.answered_ids)

    def _read_records(self) -> Iterator[tuple[str | None, str]]:
        """Yield (id, text) per line. The id is None for a failed or truncated record."""
        if not self._path.exists():
            return
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for line_number, line in enumerate(file, 1):
                if not (text := line.strip()):
                    continue
                if not _RECORD_START.startswith(text[: len(_RECORD_START)]):
                    raise ValueError(
                        f"{self._path} exists, and is not a batch's output (line {line_number})"
                    )
                try:
                    record = json.loads(text)
                except json.JSONDecodeError:
                    record = {}
                yield record["id"] if record.get("error", True) is None else None, text

    def compact(self) -> None:
        """Atomically rewrite the file with one line per answered request."""
        temporary_path = self._path.with_name(f".{self._path.name}.tmp")
        written_ids = set()
        try:
            with temporary_path.open("wb") as file:
                if self._path.exists():
                    shutil.copymode(self._path, temporary_path)
                for record_id, text in self._read_records():
                    if record_id and record_id not in written_ids:
                        written_ids.add(record_id)
                        file.write(f"{text}\n".encode(errors="surrogateescape"))
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(self._path)
        finally:
            temporary_path.unlink(missing_ok=True)
        self.answered_ids = written_ids

    @contextlib.contextmanager
    def open_appender(self) -> Iterator[Callable[[str], None]]:
        """Yield a function that appends one record. Raise if the file loses any of them."""
        with self._path.open("ab") as file:
            expected_size = file.tell()

            def append_record(text: str) -> None:
                nonlocal expected_size
                expected_size += file.write(f"{text}\n".encode())
                file.flush()

            yield append_record
            os.fsync(file.fileno())
            status = os.fstat(file.fileno())
            is_same_file = self._path.exists() and os.path.samestat(status, self._path.stat())
            if not is_same_file or status.st_size != expected_size:
                raise ValueError(
                    f"another program modified {self._path} during the run; "
                    "run the command again to answer the missing requests"
                )
