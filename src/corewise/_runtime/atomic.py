"""Atomic file writes, which keep the replaced file's permissions and leave nothing behind after a kill.

On Linux a file has no name until it is complete (`O_TMPFILE`). Where that is not supported, it is
`NAME.<random>.partial`, locked by its writer, and the next writer of `NAME` removes any that nobody holds.
"""

import errno
import os
import re
import shutil
import stat
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from corewise._files import extended

ANYONE, OWNER_AND_GROUP, OWNER_ONLY = 0o777, 0o770, 0o700
"""Masks of a file's mode."""

_ACL = "system.posix_acl_access"

PARTIAL_NAME = re.compile(r"(.+)\.[0-9a-f]{32}\.partial", re.DOTALL)

_DESCRIPTORS = Path("/proc/self/fd")


if sys.platform != "win32":
    import fcntl


@contextmanager
def write_atomically(path: Path, *, mask: int = ANYONE) -> Iterator[BinaryIO]:
    """A file to read and write, which then takes the place and the permissions of what `path` leads to.

    `mask` limits its mode.
    """
    target = _real(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    is_replacement, partial = target.exists(), _new_partial(target)
    mode = 0o666 & (OWNER_ONLY if is_replacement else mask)

    def create(_: str, flags: int) -> int:
        unnamed = _open_unnamed(target.parent, mode)
        return _locked(partial, lambda: os.open(partial, flags, mode)) if unnamed is None else unnamed

    try:
        with open(partial, "x+b", opener=create) as file:
            yield file
            file.flush()
            if is_replacement:  # a power cut must leave the old content or the new
                os.fsync(file.fileno())
            if not partial.exists():
                # Only when it is given a descriptor does Python call `linkat`, which can follow this link.
                os.link(_DESCRIPTORS / str(file.fileno()), partial, src_dir_fd=file.fileno())
            _inherit_permissions(file.fileno(), target, mask)
            if sys.platform == "win32":  # which cannot rename an open file
                file.close()
            partial.replace(target)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def partial_folder(path: Path) -> Iterator[Path]:
    """A private folder beside `path`, for drafts of which one may be published."""
    folder = _new_partial(_real(path))

    def create() -> int:
        folder.mkdir(OWNER_ONLY)
        if sys.platform == "win32":  # which cannot open a folder
            return os.open(folder / "lock", os.O_CREAT)
        return os.open(folder, os.O_RDONLY)

    descriptor = _locked(folder, create)
    try:
        yield folder
    finally:
        os.close(descriptor)
        shutil.rmtree(folder, ignore_errors=True)


def publish(draft: Path, path: Path) -> None:
    """Moves a file of a `partial_folder` into place, as `write_atomically` would."""
    target = _real(path)
    with draft.open("rb") as file:
        _inherit_permissions(file.fileno(), target, ANYONE)
    draft.replace(target)


def _real(path: Path) -> Path:
    return extended(Path(os.path.realpath(path)))


def _new_partial(target: Path) -> Path:
    """An unused name beside `target`. What killed writers left under such names is removed."""
    stem = os.fsencode(target.name)[:200].decode(errors="ignore") or "_"  # a name has at most 255 bytes
    with suppress(OSError), os.scandir(target.parent) as entries:
        for entry in entries:
            if (
                entry.name.startswith(stem)
                and (match := PARTIAL_NAME.fullmatch(entry.name))
                and match[1] == stem
            ):
                with suppress(OSError):
                    _remove_unless_held(Path(entry))
    return target.with_name(f"{stem}.{uuid.uuid4().hex}.partial")


def _remove_unless_held(partial: Path) -> None:
    if sys.platform == "win32":  # which refuses to delete a file that is open
        (partial / "lock" if partial.is_dir() else partial).unlink()
        shutil.rmtree(partial)
        return
    descriptor = os.open(partial, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink()
    finally:
        os.close(descriptor)


def _locked(partial: Path, create: Callable[[], int]) -> int:
    """Until it is locked, a new partial file looks abandoned. If it is removed for that, it is made again."""
    while True:
        _lock(descriptor := create())
        if partial.exists():
            return descriptor
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # on a file system without locks, no other writer gets one either
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def _open_unnamed(folder: Path, mode: int) -> int | None:
    """None where the system or the file system cannot make such a file, or name it later."""
    if sys.platform != "linux" or not _DESCRIPTORS.is_dir():
        return None
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    except OSError:
        return None
    _lock(descriptor)
    return descriptor


def readers_mask(sources: Iterable[Path]) -> int:
    """The mask for a file made from `sources`, which keeps out whoever they or their folders keep out."""
    readers = stat.S_IRGRP | stat.S_IROTH
    for source in (path.resolve() for path in sources):
        # Shifted, the permission to search a folder lies where that to read a file does.
        for mode in (source.stat().st_mode, *(folder.stat().st_mode << 2 for folder in source.parents)):
            readers &= mode | (stat.S_IRGRP if mode & stat.S_IROTH else 0)
    return ANYONE if readers & stat.S_IROTH else OWNER_AND_GROUP if readers else OWNER_ONLY


def _inherit_permissions(descriptor: int, replaced: Path, mask: int) -> None:
    """Gives a file the mode, ACL, group and owner of `replaced`, as far as the system allows."""
    if sys.platform == "win32" or not replaced.exists():
        return
    old = replaced.stat()
    mode = old.st_mode & mask
    try:
        os.fchown(descriptor, -1, old.st_gid)
        _copy_acl(descriptor, replaced)
    except OSError:  # the group's bits would apply to other users, so they keep only what everyone had
        everyone = mode & (mode >> 3) & stat.S_IRWXO
        mode = mode & OWNER_ONLY | everyone << 3 | everyone
    with suppress(OSError):  # FAT has no modes
        os.fchmod(descriptor, mode)
    with suppress(OSError):  # only root may give a file away
        os.fchown(descriptor, old.st_uid, -1)


def _copy_acl(descriptor: int, replaced: Path) -> None:
    """Where `replaced` has none, the one that a new file takes from its folder is removed."""
    if sys.platform != "linux":
        return
    try:
        if _ACL in os.listxattr(replaced):
            os.setxattr(descriptor, _ACL, os.getxattr(replaced, _ACL))
        else:
            os.removexattr(descriptor, _ACL)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
