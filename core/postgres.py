"""Tables in the `watchnext` schema of `stores.database`, through one connection a thread."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar

from watchnext.core.addresses import cause_of, require_extra, server_url, without_credentials
from watchnext.core.errors import SettingsError, StoreError

T = TypeVar("T")

SETTING: Final = "stores.database"
SCHEMA: Final = "watchnext"
# A peer that has vanished is noticed within seconds, at either end, so that its locks come free.
CLIENT: Final = {
    "connect_timeout": 3,
    "tcp_user_timeout": 5_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "application_name": "watchnext",
}
_SESSION: Final = f"""
    SET search_path = {SCHEMA};
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET lock_timeout = '30s'; SET idle_in_transaction_session_timeout = '30s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""
_FROM_THE_CLOCK: Final = """
    SELECT setval(name::regclass, greatest(nextval(name::regclass), %s))
    FROM pg_get_serial_sequence(%s, 'seq') AS name
"""
_threads = threading.local()
_down: set[str] = set()


@dataclass
class _Link:
    connection: Any = None
    depth: int = 0
    """Of open transactions."""
    created: set[str] = field(default_factory=set)
    lost: bool = False
    """The last failure was the connection's, and not a statement's."""

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.created.clear()


class Postgres:
    """A group of tables, made on first use. `name` is one of them, and names their lock."""

    ELEMENTS: Final = "SELECT json_array_elements_text(?::json)"

    def __init__(self, written: str, name: str, creation: Sequence[str]) -> None:
        require_extra("postgres", SETTING)
        import psycopg

        self.url = server_url(written, SETTING, ("postgresql", "postgres"))
        self._name, self._creation, self._driver = name, creation, psycopg
        try:
            self._options: dict[str, Any] = CLIENT | psycopg.conninfo.conninfo_to_dict(self.url)
        except psycopg.Error:
            raise SettingsError(f"{SETTING} is not a URL that PostgreSQL accepts.") from None

    def __str__(self) -> str:
        return without_credentials(self.url)

    @staticmethod
    def numbered(table: str, columns: str, first: int) -> list[str]:
        key = f"seq BIGINT GENERATED ALWAYS AS IDENTITY (START {first}) PRIMARY KEY"
        # Ids are bytes to compare, whatever the server's language.
        columns = columns.replace(" TEXT", ' TEXT COLLATE "C"')
        return [f"CREATE TABLE {table} ({key}, {columns})"]

    def exists(self) -> bool:
        return True

    def query(self, sql: str, *values: Any, hurried: bool = False) -> list[Any]:
        """A `hurried` caller does not wait for a server that was down when another last asked."""
        if hurried and self.url in _down:
            raise StoreError(f"{self} is out of reach.")

        def run(connection: Any) -> list[Any]:
            cursor = connection.execute(sql.replace("?", "%s"), values or None)
            return list(cursor.fetchall()) if cursor.rownumber is not None else []

        return self._run(run)

    def query_each(self, sql: str, values: Iterable[Sequence[Any]]) -> list[list[Any]]:
        """In one round trip."""
        asked = list(values)

        def run(connection: Any) -> list[list[Any]]:
            cursor = connection.cursor()
            cursor.executemany(sql.replace("?", "%s"), asked, returning=True)
            return [result.fetchall() for result in cursor.results()]

        return self._run(run) if asked else []

    def insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Within `writing`. Each connection numbers its rows from the clock on, as `Sqlite`'s."""
        names = ", ".join(f'"{name}"' for name in columns)

        def run(connection: Any) -> None:
            if (raised := f"{table}.seq") not in self._link().created:
                connection.execute(_FROM_THE_CLOCK, (time.time_ns() // 1000, table))
                self._link().created.add(raised)
            with connection.cursor().copy(f"COPY {table} ({names}) FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)

        self._run(run)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction, which may be nested.

        PostgreSQL hands out numbers before the commit, so a reader could pass a row that is yet to
        appear. Under this lock, which is held until the commit shows, numbers appear in order.
        """
        link = self._link()
        lock = f"SELECT pg_advisory_xact_lock({lock_key(self._name)})"
        self._run(lambda c: c.execute(lock if link.depth else f"BEGIN; {lock}", prepare=False))
        link.depth += 1
        try:
            yield
            if link.depth == 1:
                self._run(lambda connection: connection.execute("COMMIT", prepare=False))
        except BaseException:
            link.close()  # which rolls back
            raise
        finally:
            link.depth -= 1

    def purge(self, tables: Sequence[str]) -> None:
        self.query(f"VACUUM {', '.join(tables)}")

    def connect(self) -> Any:
        """A connection for the caller alone."""
        with self.reaching():
            connection = self._driver.connect(autocommit=True, **self._options)
            connection.execute(_SESSION)
        return connection

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except self._driver.Error as error:
            raise StoreError(
                f"Cannot use {self}: {cause_of(error, self.url)}. Check that PostgreSQL is up, "
                f"and {SETTING}."
            ) from None

    def _link(self) -> _Link:
        # A forked child must not speak on its parent's connection.
        links, key = vars(_threads), f"{os.getpid()} {self.url}"
        return links.get(key) or links.setdefault(key, _Link())  # type: ignore[no-any-return]

    def _run(self, work: Callable[[Any], T]) -> T:
        """Outside a transaction, a connection that died while idle is replaced unnoticed."""
        link = self._link()
        if not link.depth and link.connection and not link.connection.closed:
            try:
                return self._on(link, work)
            except StoreError:
                if not link.lost:
                    raise
        if not link.depth:
            try:
                link.connection = self.connect()
            except StoreError:
                _down.add(self.url)
                raise
        return self._on(link, work)

    def _on(self, link: _Link, work: Callable[[Any], T]) -> T:
        with self.reaching():
            try:
                if self._name not in link.created:
                    self._create(link.connection)
                    link.created.add(self._name)
                found = work(link.connection)
            except BaseException:
                link.lost = link.connection.broken
                link.close()
                raise
        _down.discard(self.url)
        return found

    def _create(self, connection: Any) -> None:
        made = "SELECT FROM pg_tables WHERE schemaname = %s AND tablename = %s"
        if connection.execute(made, (SCHEMA, self._name)).rowcount:
            return
        with connection.transaction():
            connection.execute(f"SELECT pg_advisory_xact_lock({lock_key(SCHEMA)})")
            # IF NOT EXISTS would ask for the right to create schemas even when there is one.
            schema = "SELECT FROM pg_namespace WHERE nspname = %s"
            if not connection.execute(schema, (SCHEMA,)).rowcount:
                connection.execute(f"CREATE SCHEMA {SCHEMA}")
            if not connection.execute(made, (SCHEMA, self._name)).rowcount:
                connection.execute(";".join(self._creation))


def lock_key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{SCHEMA} {name}".encode()).digest()[:7])
