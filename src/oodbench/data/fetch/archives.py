"""Unpacking zip and tar archives, which may write nothing outside their folder."""

import gzip
import lzma
import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from oodbench.data.progress import progress
from oodbench.util.errors import UserError

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
DAMAGE = (
    EOFError,
    gzip.BadGzipFile,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)
"""What reading a damaged or half-written archive raises."""


def unpack(archive: Path, folder: Path) -> None:
    """Extract an archive, whose content decides its format. Errors say what is wrong with it."""
    with archive.open("rb") as file:
        start = file.read(256)
    try:
        if start.startswith(b"PK"):
            _unzip(archive, folder)
        elif tarfile.is_tarfile(archive):
            _untar(archive, folder)
        else:
            raise UserError("it is not a zip or tar archive")
    except tarfile.FilterError as error:
        raise UserError(f"it is unsafe to unpack: {error}") from None
    except DAMAGE as error:
        raise UserError(f"it is damaged or incomplete ({error})") from None


def leaves_folder(name: str) -> bool:
    """Tell whether a path could lead out of the folder that it is joined to, on any system."""
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts


def _unzip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as opened:
        for member in progress(opened.infolist(), f"Unpacking {archive.name}", " files"):
            _admit(member.filename)
            try:
                opened.extract(member, folder)
            except RuntimeError as error:  # a password, or an unknown compression
                raise zipfile.BadZipFile(error) from None


def _untar(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as opened:
        for member in progress(opened, f"Unpacking {archive.name}", " files"):
            _admit(member.name)
            if member.issym() or member.islnk():
                _admit(member.linkname)
            opened.extract(member, folder, filter="data")
        # A compressed stream's checksum is tested only once its end is read.
        while opened.fileobj.read(2**20):
            pass


def _admit(name: str) -> None:
    if leaves_folder(name):
        raise UserError(f"it is unsafe to unpack: {name!r} would lie outside its folder")
