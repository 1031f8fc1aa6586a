"""Files, jobs and results, in one SQLite file.

A line's result is written in the transaction that deletes the line, so no line ever has two.
"""

import asyncio
import math
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from operator import add
from typing import IO, Concatenate, ParamSpec, TypeVar

import msgspec

from moorage.plugins.apis.batches import lines, results
from moorage.plugins.apis.batches.records import Batch, File, Job, Line, MessageBatch, Record, new_id
from moorage.plugins.apis.batches.results import Result
from moorage.plugins.apis.batches.settings import BatchSettings
from moorage.sdk import (
    KIB,
    MIB,
    BadRequestError,
    Host,
    NotFoundError,
    TooLargeError,
    UnavailableError,
    format_bytes,
)
from moorage.sdk.web import quoted

_P = ParamSpec("_P")
_T = TypeVar("_T")
_R = TypeVar("_R", bound=Record)

_VERSION = 1
_SETUP = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS records (
    id TEXT PRIMARY KEY, key TEXT, kind TEXT, purpose TEXT,
    running INTEGER, expires REAL, size INTEGER, data BLOB
);
CREATE INDEX IF NOT EXISTS records_by_key ON records (key, kind, id);
CREATE INDEX IF NOT EXISTS records_by_age ON records (running, expires);
CREATE TABLE IF NOT EXISTS chunks (content TEXT, number INTEGER, data BLOB, PRIMARY KEY (content, number));
CREATE TABLE IF NOT EXISTS lines (
    job TEXT, number INTEGER, custom_id TEXT, model TEXT, prefix BLOB, data BLOB, PRIMARY KEY (job, number)
);
PRAGMA user_version = {version};
COMMIT;
"""
_RECORD_BYTES = 4 * KIB
"""What a file or a job counts for beside its content, so that their number is bounded too."""
_LINE_BYTES = 512
"""What a line counts for beside its text: room for the result of one that is never run."""
_decode = msgspec.msgpack.Decoder(File | Batch | MessageBatch).decode


class UnknownObjectError(NotFoundError):
    code = "object_not_found"


class StorageFullError(TooLargeError):
    code = "storage_full"


class StoreInUseError(UnavailableError):
    code = "batches_in_use"


def _transaction(
    method: Callable[Concatenate["Store", _P], _T],
) -> Callable[Concatenate["Store", _P], Awaitable[_T]]:
    """Runs a method on the store's thread, where calls take effect whole and in their order."""

    def call(store: "Store", /, *args: _P.args, **kwargs: _P.kwargs) -> Awaitable[_T]:
        return asyncio.wrap_future(store.thread.submit(store.commit, partial(method, store, *args, **kwargs)))

    return call


class Store:
    """It locks its file for as long as the server runs, so no other server answers the same lines."""

    def __init__(self, host: Host) -> None:
        self.thread = ThreadPoolExecutor(1, "batches")
        self._host, self._path = host, BatchSettings.path(host.config)
        self._connection: sqlite3.Connection | None = None
        self._used: dict[str, int] = {}
        """Bytes by key. It is replaced and never changed, since the event loop reads it."""
        self._arriving = Counter[str]()
        self._must_sync = False

    def check_room(self, key: str, more: int = 0, *, arriving: bool = False) -> None:
        """With `arriving`, uploads that are under way count too. Only the event loop may ask for that."""
        settings, used = BatchSettings.of(self._host.config), Counter(self._used)
        used.update(self._arriving if arriving else ())
        for whose, size, limit, name in (
            ("This key's", used[key], settings.disk_per_key, "disk_per_key"),
            ("This server's", used.total(), settings.disk, "disk"),
        ):
            if size + more > limit:
                raise StorageFullError(
                    f"{whose} files and batches would take over {format_bytes(limit)}.",
                    f"Delete some, or raise `{name}` under [plugins.batches].",
                )

    @contextmanager
    def reserve(self, key: str) -> Iterator[Callable[[int], None]]:
        """Gives a function that holds room for more of an upload's bytes, until the block ends."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self.check_room(key, size, arriving=True)
            self._arriving[key] += size
            held += size

        try:
            yield hold
        finally:
            self._arriving[key] -= held

    @_transaction
    def add_file(self, file: File, source: IO[bytes]) -> None:
        for number, data in enumerate(iter(partial(source.read, MIB), b"")):
            self._execute("INSERT INTO chunks VALUES (?, ?, ?)", file.content, number, data)
            file.size += len(data)
        self._admit(file)

    @_transaction
    def add_batch(self, job: Batch) -> None:
        file = self._find(File, job.key, job.input_file_id)
        with tempfile.TemporaryFile() as copy:
            query = "SELECT data FROM chunks WHERE content = ? ORDER BY number"
            copy.writelines(data for (data,) in self._execute(query, file.content))
            copy.seek(0)
            self._add_job(job, lines.file_entries(copy, self._host.config))

    @_transaction
    def add_message_batch(self, job: MessageBatch, body: IO[bytes]) -> None:
        self._add_job(job, lines.listed_entries(body.read(), self._host.config))

    async def find(self, kind: type[_R], key: str, name: str) -> _R:
        return await self._run(partial(self._find, kind, key, name))

    async def page(
        self, kind: type[_R], key: str, limit: int, *, after: str, ascending: bool, purpose: str = ""
    ) -> tuple[list[_R], bool]:
        """The records that follow `after`, and whether there are more."""
        comparison, order = (">", "ASC") if ascending else ("<", "DESC")
        query = f"""SELECT data FROM records WHERE key = ? AND kind = ? AND ? IN ('', purpose)
            AND id {comparison} ? ORDER BY id {order} LIMIT ?"""
        given = key, kind.__name__, purpose, after or ("" if ascending else "~"), limit + 1
        found = await self._run(lambda: [_decode(data) for (data,) in self._execute(query, *given)])
        return found[:limit], len(found) > limit

    async def read(self, record: Record) -> AsyncIterator[bytes]:
        last, data = await self._chunks(record.content, -1)
        while data:
            yield data
            last, data = await self._chunks(record.content, last)

    @_transaction
    def delete(self, record: Record) -> None:
        self._delete(record)

    @_transaction
    def queue(self, job: Job) -> list[tuple[str, int]]:
        """The models and numbers of the unanswered lines, in the order in which to run them."""
        query = "SELECT model, number FROM lines WHERE job = ? ORDER BY model, prefix, number"
        return self._execute(query, job.id).fetchall()

    @_transaction
    def line(self, job: Job, number: int) -> Line | None:
        query = "SELECT custom_id, data FROM lines WHERE job = ? AND number = ?"
        row = self._execute(query, job.id, number).fetchone()
        return Line(number=number, custom_id=row[0], data=row[1]) if row else None

    @_transaction
    def answer(self, job: Job, line: Line, result: Result) -> bool:
        """Keep a line's result, unless it has one. Returns whether the job is over."""
        if not self._execute("DELETE FROM lines WHERE job = ? AND number = ?", job.id, line.number).rowcount:
            return True
        job = self._find(type(job), job.key, job.id)
        job.size -= len(line.data) + _LINE_BYTES
        self._write_result(job, line, result)
        if job.unanswered:
            self._save(job)
        else:
            self._end(job, Result("succeeded"))
        return not job.unanswered

    @_transaction
    def stop(self, job: Job, rest: Result) -> None:
        """End a job if it is running, with `rest` as the result of each unanswered line."""
        if not (job := self._find(type(job), job.key, job.id)).ended:
            self._end(job, rest)

    @_transaction
    def sweep(self) -> tuple[list[Job], float]:
        """End and delete what is due. Returns the running jobs, oldest first, and when to sweep again."""
        now, query = time.time(), "SELECT data FROM records WHERE running = ? AND expires <= ?"
        jobs = sorted(
            (_decode(data) for (data,) in self._execute(query, 1, math.inf)), key=lambda j: j.created
        )
        for job in jobs:
            if job.deadline <= now:
                self._end(job, Result("expired"))
        for (data,) in self._execute(query, 0, now).fetchall():
            self._delete(_decode(data))
        jobs = [job for job in jobs if not job.ended]
        (expiry,) = self._execute("SELECT min(expires) FROM records WHERE running = 0").fetchone()
        return jobs, min([expiry or math.inf, *(job.deadline for job in jobs)])

    async def close(self) -> None:
        await asyncio.to_thread(self.thread.shutdown)
        if self._connection:
            self._connection.close()

    def commit(self, work: Callable[[], _T]) -> _T:
        """A line's result survives the process. What a client is told of also survives a power cut."""
        try:
            self._connection = self._connection or self._connect()
            used, self._must_sync = self._used, False
            try:
                with self._connection:
                    value = work()
            except BaseException:
                self._used = used
                raise
            if self._must_sync:
                self._execute("PRAGMA wal_checkpoint(TRUNCATE)")
            return value
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                remedy = "Use that server, or give this one its own `database` under [plugins.batches]."
                raise StoreInUseError(f"Another server holds the batches in {self._path}.", remedy) from error
            remedy = "See that its disk has room, or move it away if it is damaged."
            raise UnavailableError(f"Batches cannot be kept in {self._path}: {error}.", remedy) from error

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch(0o600)
        connection = sqlite3.connect(self._path, timeout=0, check_same_thread=False)
        try:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > _VERSION:
                raise sqlite3.DatabaseError(f"it has version {version}, from a later Moorage")
            connection.executescript(_SETUP.format(version=_VERSION))
            self._used = dict(connection.execute("SELECT key, sum(size) FROM records GROUP BY key"))
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    @_transaction
    def _run(self, work: Callable[[], _T]) -> _T:
        return work()

    def _execute(self, query: str, *values: object) -> sqlite3.Cursor:
        assert self._connection
        return self._connection.execute(query, values)

    def _find(self, kind: type[_R], key: str, name: str) -> _R:
        row = self._execute("SELECT data FROM records WHERE id = ? AND key = ?", name, key).fetchone()
        if row and isinstance(record := _decode(row[0]), kind):
            return record
        what = "file" if kind is File else "batch"
        raise UnknownObjectError(f"This key has no {what} {quoted(name)}.", "It may have expired.")

    @_transaction
    def _chunks(self, content: str, last: int) -> tuple[int, bytes]:
        """About a mebibyte of the chunks after number `last`, and the number that they end with."""
        query = "SELECT number, data FROM chunks WHERE content = ? AND number > ? ORDER BY number"
        joined = bytearray()
        for number, data in self._execute(query, content, last):
            joined += data
            last = number
            if len(joined) >= MIB:
                break
        return last, bytes(joined)

    def _add_job(self, job: Job, entries: lines.Entries) -> None:
        for line, error in lines.read_lines(job, entries, self._host.config):
            job.total += 1
            if error:
                self._write_result(job, line, Result("errored", error=error))
            else:
                self._execute(
                    "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", job.id, *msgspec.structs.astuple(line)
                )
                job.size += len(line.data) + _LINE_BYTES
        if not job.total:
            raise BadRequestError("The batch has no requests.", "Give it at least one.")
        self._admit(job)
        if not job.unanswered:
            self._end(job, Result("succeeded"))

    def _admit(self, record: Record) -> None:
        self.check_room(record.key, record.size + _RECORD_BYTES)
        self._save(record)
        self._must_sync = True

    def _write_result(self, job: Job, line: Line, result: Result) -> None:
        data, content = results.encode(job, line, result), job.content
        if isinstance(job, Batch):
            content = f"{job.id}_{'output' if result.body else 'error'}"
            job.tokens = tuple(map(add, job.tokens, result.tokens))
        self._execute("INSERT INTO chunks VALUES (?, ?, ?)", content, line.number, data)
        job.counts[result.outcome] = job.counts.get(result.outcome, 0) + 1
        job.result_sizes[content] = job.result_sizes.get(content, 0) + len(data)
        job.size += len(data)

    def _end(self, job: Job, rest: Result) -> None:
        for number, custom_id in self._execute("SELECT number, custom_id FROM lines WHERE job = ?", job.id):
            self._write_result(job, Line(number=number, custom_id=custom_id), rest)
        self._execute("DELETE FROM lines WHERE job = ?", job.id)
        job.ended, job.outcome = time.time(), rest.outcome
        job.expires, job.size = job.ended + job.retention, job.result_sizes.get(job.content, 0)
        if isinstance(job, Batch):
            for content, size in job.result_sizes.items():
                name = job.file_ids[content.rpartition("_")[2]] = new_id("file-")
                file = File(id=name, key=job.key, content=content, filename=f"{content}.jsonl")
                file.purpose, file.expires, file.size = "batch_output", job.expires, size
                self._save(file)
        self._save(job)
        self._must_sync = True

    def _save(self, record: Record) -> None:
        size, running = record.size + _RECORD_BYTES, isinstance(record, Job) and not record.ended
        self._recount(record, size)
        row = record.id, record.key, type(record).__name__, record.purpose, running, record.expires, size
        self._execute(
            "REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *row, msgspec.msgpack.encode(record)
        )

    def _delete(self, record: Record) -> None:
        self._recount(record, 0)
        self._execute("DELETE FROM records WHERE id = ?", record.id)
        self._execute("DELETE FROM chunks WHERE content = ?", record.content)
        self._must_sync = True

    def _recount(self, record: Record, size: int) -> None:
        (before,) = self._execute("SELECT total(size) FROM records WHERE id = ?", record.id).fetchone()
        self._used = self._used | {record.key: self._used.get(record.key, 0) + size - int(before)}
