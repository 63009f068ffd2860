"""Compiled objects and tuning winners on disk. Whatever goes wrong with the cache costs only time.

Its bytes are executed, so it uses only a folder and files that nobody but this user can change.
"""

import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Literal

from tilery.codegen import LLVM_VERSION

# Each kind has these limits to itself, so that kernels, which are quick to make again, never push a winner out.
Kind = Literal["kernel", "winner"]
MOST_ENTRIES, MOST_BYTES = 2000, 256 << 20

_DIGEST_BYTES = 32
_OURS = re.compile(r"[0-9a-f]{40}(?:\.[0-9a-f]{16})?\.(\w+)")  # the folder may hold users' files too
_ABANDONED_SECONDS = 600


def read(description: str, kind: Kind = "kernel") -> bytes | None:
    with suppress(OSError), _folder(create=False) as folder:
        name = _name(description, kind)
        with open(name, "rb", opener=partial(_open, folder)) as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and _is_private(status) and status.st_size <= _largest_entry():
                digest, data = file.read(_DIGEST_BYTES), file.read()
                if digest == _digest(name, data):
                    with suppress(OSError):
                        os.utime(file.fileno())  # the entries that were used longest ago go first
                    return data
    return None


def write(description: str, data: bytes, kind: Kind = "kernel") -> None:
    if _DIGEST_BYTES + len(data) > _largest_entry():
        return
    with suppress(OSError), _folder(create=True) as folder:
        name = _name(description, kind)
        partly = name.replace(kind, f"{os.urandom(8).hex()}.part")
        try:
            with open(partly, "xb", opener=partial(_open, folder)) as file:
                os.fchmod(file.fileno(), 0o600)  # whatever the umask
                file.write(_digest(name, data) + data)
            os.replace(partly, name, src_dir_fd=folder, dst_dir_fd=folder)  # readers see all of it or none
        finally:
            _remove(folder, partly)
            _trim(folder, kind)


def _largest_entry() -> int:
    return MOST_BYTES // 4


def _trim(folder: int, kind: Kind) -> None:
    entries = []
    for ours in filter(None, map(_OURS.fullmatch, os.listdir(folder))):
        with suppress(OSError):  # another process may be trimming too
            status = os.stat(ours[0], dir_fd=folder, follow_symlinks=False)
            if ours[1] == kind:
                entries.append((status.st_mtime_ns, status.st_size, ours[0]))
            elif ours[1] == "part" and abs(time.time() - status.st_mtime) > _ABANDONED_SECONDS:
                _remove(folder, ours[0])  # its writer was killed
    total = 0
    for count, (_, size, name) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if count > MOST_ENTRIES or total > MOST_BYTES:
            _remove(folder, name)


def _open(folder: int, name: str, flags: int) -> int:
    """It follows no link, and does not wait for a pipe."""
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)


def _remove(folder: int, name: str) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=folder)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


@contextmanager
def _folder(create: bool) -> Iterator[int]:
    """A descriptor, so that the folder that is checked is the one that is used. In a shared one, each user has one."""
    root = _root()
    for flags in (0, os.O_NOFOLLOW):
        path = root / f"user-{os.geteuid()}" if flags else root
        if create:
            _make(path)
        with ExitStack() as stack:
            stack.callback(os.close, folder := os.open(path, os.O_DIRECTORY | flags))
            if _is_private(os.fstat(folder)):
                yield folder
                return
    raise PermissionError("the cache's folder is not private")


def _make(path: Path) -> None:
    for each in (*reversed(path.parents), path):
        if not each.exists():
            with suppress(FileExistsError):
                each.mkdir(0o700)
                if each.lstat().st_mode & 0o700 != 0o700:  # the umask took the owner's own rights
                    each.chmod(0o700)


def _root() -> Path:
    return _root_for(*map(os.environ.get, ("TILERY_CACHE_DIR", "XDG_CACHE_HOME", "HOME")))


@cache  # each new shape looks for a winner, and finding the folder would take longer than its plan
def _root_for(chosen: str | None, *_: str | None) -> Path:
    try:
        if chosen:
            return Path(chosen).expanduser()
        from platformdirs import user_cache_path

        if (usual := user_cache_path("tilery")).is_absolute():
            return usual
    except RuntimeError:
        pass
    raise FileNotFoundError("this user has no home")


def _digest(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _name(description: str, kind: Kind) -> str:
    key = hashlib.sha256(f"{_source_digest()} {LLVM_VERSION} {description}".encode()).hexdigest()
    return f"{key[:40]}.{kind}"


@cache
def _source_digest() -> str:
    paths = sorted(Path(__file__).parents[1].rglob("[!.]*.py"))  # an editor's lock is a link to nowhere
    if not paths:
        raise FileNotFoundError("without the source, one release's kernels could not be told from another's")
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()
