"""Fetching one file, from a URL or a path, and checking that it is what it should be."""

import gzip
import hashlib
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from oodbench.data.fetch import archives
from oodbench.data.progress import progress
from oodbench.util.errors import UserError
from oodbench.util.files import is_disk_full, replacing

_PATIENCE = (5, 30)  # seconds to connect, and of silence


@dataclass(frozen=True)
class Remote:
    """One file to download. It is unpacked if its name is a zip or tar archive's."""

    url: str
    name: str = ""
    """What the file is called. Default: the end of its URL."""
    checksum: str | None = None
    """Such as "md5:…". That of a lone `.gz` file is of its content, so it may be recompressed."""
    optional: bool = False
    """Whether a user's folder or mirror may lack it."""

    def __post_init__(self) -> None:
        name = self.name or Path(unquote(urlsplit(self.url).path)).name
        object.__setattr__(self, "name", name)

    @property
    def is_archive(self) -> bool:
        return self.name.lower().endswith(archives.SUFFIXES)


def is_url(origin: str) -> bool:
    return origin.lower().startswith(("http://", "https://"))


def receive(place: str, remote: Remote, work: Path, draft: Path) -> None:
    """Download a file unless it is local, check it, and unpack or copy it into `draft`."""
    path = Path(place).expanduser()
    if is_url(place):
        path = work / f"{hashlib.sha256(place.encode()).hexdigest()[:8]}-{remote.name}"
        if not path.exists():
            _download(place, path, remote.name)
    elif not path.is_file():
        raise UserError("there is no such file or folder")
    try:
        check_file(path, remote)
        if remote.is_archive:
            archives.unpack(path, draft)
        else:
            shutil.copyfile(path, draft / remote.name)
    except UserError:
        if is_url(place):
            path.unlink()
        raise


class _Meter:
    """What pooch asks of a progress bar. Its own counts are wrong if no length is announced."""

    total = 0

    def __init__(self, bar: Any, path: Path) -> None:
        self._bar, self._path = bar, path

    def update(self, _: int) -> None:
        self._bar.total = self.total or None
        self._bar.update(self._path.stat().st_size - self._bar.n)

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass


def _download(url: str, path: Path, name: str) -> None:
    import pooch

    print(f"Downloading {url}", file=sys.stderr)
    try:
        with replacing(path) as part, progress(None, name, "B") as bar:
            meter = _Meter(bar, part)
            pooch.HTTPDownloader(meter, chunk_size=2**16, timeout=_PATIENCE)(url, part, None)
    except (OSError, ValueError) as error:
        if is_disk_full(error):
            raise
        raise UserError(f"the download failed ({_cause(error)})") from None


def _cause(error: BaseException) -> str:
    """Return the innermost error's words, without the layers that the HTTP stack wraps it in."""
    inner = error.__cause__ or error.__context__
    return _cause(inner) if inner else str(error)


def check_file(path: Path, remote: Remote) -> None:
    with path.open("rb") as file:
        start = file.read(256).lstrip().lower()
    if not start:
        raise UserError("it is empty")
    if start.startswith((b"<!doctype html", b"<html")):
        raise UserError("it is a web page, such as a sign-in or quota notice, and not the file")
    if not remote.checksum:
        return
    algorithm, _, expected = remote.checksum.partition(":")
    packed = not remote.is_archive and start.startswith(b"\x1f\x8b")
    try:
        with gzip.open(path) if packed else path.open("rb") as content:
            actual = hashlib.file_digest(content, algorithm).hexdigest()
    except archives.DAMAGE as error:
        raise UserError(f"it is damaged or incomplete ({error})") from None
    if actual != expected:
        raise UserError(f"its {algorithm} checksum is {actual}, and should be {expected}")
