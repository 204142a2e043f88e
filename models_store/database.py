"""The SQL database: SQLite in the data directory, or PostgreSQL."""

import sqlite3
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, func, inspect, make_url, select
from sqlalchemy.engine.interfaces import DBAPIConnection
from sqlalchemy.orm import Session, sessionmaker

SQLITE_FILE = "records.sqlite"

# Unlimited overflow: no thread blocks on the pool. Parameters contain histories, so logged errors must omit them.
_ENGINE_OPTIONS = {"max_overflow": -1, "hide_parameters": True}


class Lock(IntEnum):
    RECORDS = 0x5E9A0D01
    BLOBS = 0x5E9A0D02  # held during blob deletion, which can be slow on remote storage


def _configure_sqlite(connection: DBAPIConnection, _record: object) -> None:
    cursor = connection.cursor()
    cursor.execute("PRAGMA journal_mode=WAL")  # readers never block on a writer
    cursor.execute("PRAGMA secure_delete=ON")
    cursor.close()


def _create_sqlite_engine(path: Path) -> Engine:
    return create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 30}, **_ENGINE_OPTIONS)


def _open_sqlite_database(path: Path) -> Engine:
    if not path.exists():  # closing a file drops the locks that SQLite holds on it
        path.touch(mode=0o600)
    engine = _create_sqlite_engine(path)
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def _create_postgresql_engine(url: str) -> Engine:
    parsed_url = make_url(url).set(drivername="postgresql+psycopg")
    timeouts = {"connect_timeout": "10", "tcp_user_timeout": "20000", "keepalives_idle": "10"}
    return create_engine(parsed_url.set(query=timeouts | dict(parsed_url.query)), pool_pre_ping=True, **_ENGINE_OPTIONS)


def list_tables(url: str | None, directory: Path) -> list[str]:
    """Return the table names, without creating the database or changing its journal mode."""
    if url is None and not (directory / SQLITE_FILE).exists():
        return []
    engine = _create_sqlite_engine(directory / SQLITE_FILE) if url is None else _create_postgresql_engine(url)
    try:
        return inspect(engine).get_table_names()
    finally:
        engine.dispose()


class _LookupCache:
    """Lookup results, valid until SQLite's data_version shows a commit by any other connection or process."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.Lock()
        self._connection: Connection | None = None  # data_version is comparable only within one connection
        self._data_version: int | None = None
        self._results: dict[Hashable, Any] = {}
        event.listen(engine, "engine_disposed", lambda _engine: self._close_connection())

    def get_valid_results(self) -> dict[Hashable, Any]:
        with self._lock:
            self._connection = self._connection or self._engine.connect()
            try:
                # SQLAlchemy's result objects cost ten times as much as this statement.
                [(data_version,)] = self._connection.connection.execute("PRAGMA data_version").fetchall()
            except sqlite3.Error:
                self._close_connection()
                return {}  # the lookup then reads the database, and reports any error
            if data_version != self._data_version:
                # A new dict, so that a concurrent lookup that preceded the commit writes to the discarded one.
                self._data_version, self._results = data_version, {}
            return self._results

    def _close_connection(self) -> None:
        connection, self._connection, self._data_version = self._connection, None, None
        if connection is not None:
            connection.invalidate()


class Database:
    def __init__(self, url: str | None, directory: Path) -> None:
        self.is_embedded = url is None
        self.engine = _open_sqlite_database(directory / SQLITE_FILE) if url is None else _create_postgresql_engine(url)
        self.read_session = sessionmaker(self.engine, expire_on_commit=False)
        self._lookup_cache = _LookupCache(self.engine) if self.is_embedded else None

    def read_cached[T](self, cache_key: Hashable, lookup: Callable[[Session], T]) -> T:
        """Return the result of `lookup`, which callers must not modify. With SQLite, it is cached unless it is None."""
        results = self._lookup_cache.get_valid_results() if self._lookup_cache else {}
        if cache_key in results:
            return results[cache_key]
        with self.read_session() as session:
            if (result := lookup(session)) is not None:
                results[cache_key] = result
        return result

    @contextmanager
    def transaction(self, lock: Lock = Lock.RECORDS) -> Iterator[Session]:
        """Open a write transaction. Transactions with the same `lock` are serialized across all hosts."""
        with self.read_session.begin() as session:
            if self.is_embedded:
                session.connection().exec_driver_sql("BEGIN IMMEDIATE")
            else:
                # The timeout releases the lock if the client's host disconnects.
                set_idle_timeout = func.set_config("idle_in_transaction_session_timeout", "45s", True)
                session.execute(select(set_idle_timeout, func.pg_advisory_xact_lock(int(lock))))
            yield session

    def truncate_wal(self) -> None:
        """Truncate SQLite's write-ahead log, which still contains deleted rows."""
        if self.is_embedded:
            with self.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
