"""Compiled objects on disk. The cache is disposable: whatever goes wrong with it costs only time."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from tilery.codegen import LLVM_VERSION

MOST_ENTRIES = 2000
_DIGEST_BYTES = 32
_KEY_DIGITS = 40


def read(description: str) -> bytes | None:
    key = _key(description)
    with suppress(OSError), (_folder() / f"{key}.kernel").open("rb") as file:
        status = os.fstat(file.fileno())
        # These bytes will be executed, so they must be this user's own, whole, and stored under this key.
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            digest, code = file.read(_DIGEST_BYTES), file.read(1 << 26)
            if digest == _digest(key, code):
                return code
    return None


def write(description: str, code: bytes) -> None:
    key, folder = _key(description), _folder()
    temporary = folder / f"{key}.{os.urandom(8).hex()}.kernel"
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            temporary.touch(0o600, exist_ok=False)
            temporary.write_bytes(_digest(key, code) + code)
            temporary.replace(folder / f"{key}.kernel")  # atomic: readers see all of it or none
        finally:
            temporary.unlink(missing_ok=True)
        _trim(folder)


def _trim(folder: Path) -> None:
    entries = list(folder.glob("[0-9a-f]" * _KEY_DIGITS + "*.kernel"))  # the folder may hold users' files too
    if len(entries) > MOST_ENTRIES:
        for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime)[: -MOST_ENTRIES // 2]:
            entry.unlink(missing_ok=True)


def _folder() -> Path:
    if chosen := os.environ.get("TILERY_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111 - Path's own raises where there is no home
    from platformdirs import user_cache_path

    return user_cache_path("tilery")


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _key(description: str) -> str:
    return hashlib.sha256(f"{_source_digest()} {LLVM_VERSION} {description}".encode()).hexdigest()[:_KEY_DIGITS]


@cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
