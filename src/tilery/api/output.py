"""Writing files so that a failure, such as a full disk, leaves what was there."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tilery.errors import TileryError

_DESCRIPTORS = ("/dev/std", "/dev/fd/", "/proc/")  # these may lead to a file that the shell has open


def write(files: Mapping[Path, bytes], make_folders: bool = False) -> None:
    """Each is written beside its place, and moved there once all are whole. A device or a pipe is written directly."""
    drafts: dict[Path, Path] = {}
    try:
        for path, data in files.items():
            if make_folders:
                path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and (not path.is_file() or str(path).startswith(_DESCRIPTORS)):
                path.write_bytes(data)
                continue
            drafts[path] = draft = Path(os.path.realpath(path)).with_name(f".tilery-{os.urandom(8).hex()}")
            with draft.open("xb") as file:
                if path.exists():
                    path.open("ab").close()  # a rename would not respect a read-only file
                    draft.chmod(path.stat().st_mode & 0o777)
                file.write(data)
        for path, draft in drafts.items():
            draft.replace(os.path.realpath(path))
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        raise TileryError(f"cannot write {str(path)!r}: {getattr(error, 'strerror', error)}") from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()
