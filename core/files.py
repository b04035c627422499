"""Files on a disk or in a bucket. A write is whole or absent, whenever the process dies.

A path in a bucket has a `Path`'s `/`, `name`, `glob` and `exists`. Polars takes it as `str(path)`.
"""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Final

from watchnext.core.addresses import cause_of
from watchnext.core.errors import StoreError

THREADS: Final = 16
_S3_CLIENT: Final = {"connect_timeout": 5, "retries": {"mode": "standard", "max_attempts": 2}}


def in_bucket(url: str) -> Path:
    from upath import UPath

    # Other machines write too, so no listing may be remembered.
    path: Any = UPath(url.rstrip("/"), use_listings_cache=False, config_kwargs=_S3_CLIENT)
    return path  # type: ignore[no-any-return]


def is_local(path: object) -> bool:
    return not str(path).startswith("s3://")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a local scratch file to write, which then durably takes the place of `path`."""
    if not is_local(path):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, path.name)
            _upload(Path(folder, path.name), path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
        sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def move_in(files: Mapping[Path, Path]) -> None:
    """Durably puts each local file at its target. What is left of it is the caller's to remove."""
    with ThreadPoolExecutor(THREADS) as pool:
        if not all(map(is_local, files.values())):
            list(pool.map(_upload, files, files.values()))
            return
        for file, target in files.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
        list(
            pool.map(sync, {p for target in files.values() for p in (target, *target.parents[:2])})
        )


def read(path: Path) -> bytes | None:
    """None only when there is no such file, and never because its store is out of reach."""
    with reaching(path), suppress(FileNotFoundError):
        return path.read_bytes()
    return None


def stamp_of(path: Path) -> object:
    """Changes when the file does. None when it is missing or out of reach."""
    with suppress(OSError, StoreError), reaching(path):
        if not is_local(path):
            return _filesystem(path).info(str(path))["ETag"]
        found = path.stat()
        return found.st_ino, found.st_mtime_ns
    return None


def remove(path: Path) -> None:
    """A file or a whole folder, if it is there."""
    with reaching(path), suppress(FileNotFoundError):
        if not is_local(path):
            _filesystem(path).rm(str(path), recursive=True)
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def reaching(path: Path) -> Iterator[None]:
    """Turns a bucket's many kinds of failure into one that says what to check."""
    if is_local(path):
        yield
        return
    from botocore.exceptions import BotoCoreError

    try:
        yield
    except (OSError, BotoCoreError) as error:
        raise StoreError(
            f"Cannot use {path}: {cause_of(error)}. Check stores.files, that the bucket exists, "
            "and AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from None


def _upload(file: Path, target: Path) -> None:
    with reaching(target):
        _filesystem(target).put_file(str(file), str(target))


def _filesystem(path: Any) -> Any:
    return path.fs
