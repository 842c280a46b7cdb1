"""Writes files so that no reader, and no crash, ever meets half of one."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path


def replace_file(path: Path, content: str | bytes) -> None:
    """Writes through symbolic links, and keeps the mode and owner of a file that exists."""
    data = content.encode("utf-8") if isinstance(content, str) else content
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".ds_guard-{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if target.exists():
                _copy_permissions(target.stat(), temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _copy_permissions(original: os.stat_result, path: Path) -> None:
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):  # only root may give a file away
            os.chown(path, original.st_uid, original.st_gid)
    path.chmod(stat.S_IMODE(original.st_mode))
