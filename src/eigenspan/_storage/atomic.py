"""Writing a file so that it is complete or absent."""

import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def open_atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same file name, which replaces `path` on success.

    As with `open(path, "w")`, a link is followed, and an existing file keeps its owner and mode, as
    far as the file system and the process's privileges allow.
    """
    target = Path(os.path.realpath(path))
    exists = target.exists()
    if exists and not target.is_file():
        raise OSError(
            f"Cannot write {os.fspath(path)!r}: it is a directory or a device. Name a file."
        )
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    try:
        directory = tempfile.TemporaryDirectory(prefix=".eigenspan-", dir=target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    with directory:
        temporary = Path(directory.name, Path(path).name)
        # Some writers create private files, so find the mode that an ordinary one gets.
        temporary.touch()
        status = (target if exists else temporary).stat()
        temporary.unlink()
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if exists and hasattr(os, "chown"):
            for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                with suppress(OSError):
                    os.chown(temporary, *owner)
        with suppress(OSError):  # Some mounted file systems have no modes.
            temporary.chmod(stat.S_IMODE(status.st_mode))
        temporary.replace(target)
