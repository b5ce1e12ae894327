"""Who may read a file that replaces another, or that is derived from others."""

import errno
import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

ANYONE, OWNER_AND_GROUP, OWNER_ONLY = 0o777, 0o770, 0o700
"""Masks of a file's mode."""

_ACL = "system.posix_acl_access"


def inherit_permissions(descriptor: int, replaced: Path, mask: int) -> None:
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


def readers_mask(sources: Iterable[Path]) -> int:
    """The mask for a file made from `sources`, which keeps out whoever they or their folders keep out."""
    readers = stat.S_IRGRP | stat.S_IROTH
    for source in (path.resolve() for path in sources):
        # Shifted, the permission to search a folder lies where that to read a file does.
        for mode in (source.stat().st_mode, *(folder.stat().st_mode << 2 for folder in source.parents)):
            readers &= mode | (stat.S_IRGRP if mode & stat.S_IROTH else 0)
    return ANYONE if readers & stat.S_IROTH else OWNER_AND_GROUP if readers else OWNER_ONLY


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
