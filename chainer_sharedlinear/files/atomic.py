"""Writing a file without putting the old one at risk."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

type File = str | os.PathLike | IO[bytes]


@contextlib.contextmanager
def replacing(file: File) -> Iterator[IO[bytes]]:
    """Write beside the named file, and take its place once whole. An open file is used as it is.

    ``tempfile`` will not do: on Windows it hangs in a folder that is not writable, and what it
    makes is readable by its owner alone (CPython issues 66305 and 118486).
    """
    if not isinstance(file, (str, os.PathLike)):
        yield file
        return
    if os.path.exists(file) and not (os.path.isfile(file) and os.access(file, os.W_OK)):
        with open(file, "wb") as device:  # a pipe, say; or this raises the usual error
            yield device
        return
    target = Path(os.path.realpath(file))
    draft = target.with_name(f".writing-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as opened:
            if target.exists():
                _copy_access(target, draft)
            yield opened
            opened.flush()
            os.fsync(opened.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno is None or str(error.filename) not in ("None", str(draft)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(file)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _copy_access(old: Path, new: Path) -> None:
    """The group, the owner and the mode, as far as this user and this file system allow."""
    if hasattr(os, "chown"):
        status = old.stat()
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
    with contextlib.suppress(PermissionError):
        shutil.copymode(old, new)
