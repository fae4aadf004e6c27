"""Where a dataset's files come from, and putting them in the data folder whole or not at all."""

import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock
from rich.filesize import decimal

from oodbench.data.fetch import archives, hub
from oodbench.data.fetch.download import Remote, check_file, is_url, receive
from oodbench.util.errors import UserError

_LARGEST_COPY = 5 * 10**9
_DEEPEST_ROOT = 3


@dataclass(frozen=True)
class Source:
    """A folder of files that a dataset reads, and how to come by it."""

    name: str
    """As in `oodbench data get NAME`."""
    folder: str
    """Its place in the data folder."""
    expects: tuple[str, ...]
    """Patterns that must each match in `folder`, also as `.gz`. They find an archive's root."""
    files: tuple[Remote, ...] = ()
    size: int | None = None
    """Roughly how many bytes are downloaded."""
    automatic: bool = False
    """Whether `run` fetches it unasked. Only small sets that need no licence are."""
    terms: str = ""
    """A sentence on its licence or registration."""
    arrange: Callable[[Path], None] | None = None
    """Turns a folder of the unpacked `files` into the expected layout, in place."""
    extras: tuple[str, ...] = ()
    """Patterns of what is read if it is there."""
    notice: str = ""
    """What to say before `files` are tried, such as that their host is reported to be gone."""
    copies: tuple[str, ...] = ()
    """Other people's copies, as `--from` takes them. They are suggested, and not used unasked."""
    from_tables: Callable[[Sequence[Path], Path], None] | None = None
    """Writes the expected layout into a folder, from a copy's Parquet or Arrow files."""

    def missing(self, raw: Path) -> list[str]:
        """Return the patterns that nothing in the data folder matches."""
        return self._unmatched(raw / self.folder)

    def ensure(self, raw: Path) -> None:
        """Do nothing if the files are there, fetch them if that is automatic, or say how to."""
        if not self.missing(raw):
            return
        if not self.automatic:
            raise UserError(self.instructions(raw))
        self.get(raw)

    def instructions(self, raw: Path) -> str:
        """Say what is missing, how large it is, and how to get it."""
        folder = raw / self.folder
        state = f"lacks {', '.join(self.missing(raw))}" if folder.exists() else "does not exist"
        size = f"about {decimal(self.size)}" if self.size else "of unknown size"
        lines = [
            f"{self.name} is not in the data folder: {folder} {state}.",
            f"It is {size}. {self.terms}".rstrip(),
            "Expected layout:",
            *(f"  {self.folder}/{pattern}" for pattern in self.expects),
            *([f"To download it: {self._command(raw)}"] if self.files else []),
            *([self.notice] if self.notice else []),
            *self._other_ways(raw),
        ]
        return "\n  ".join(lines)

    def verify(self, raw: Path) -> None:
        """Raise `UserError` if a file is missing, or one with a known checksum has another."""
        if self.missing(raw):
            raise UserError(self.instructions(raw))
        self._verify_loose(raw / self.folder)

    def get(self, raw: Path, origins: Sequence[str] = ()) -> None:
        """Fill the folder from `origins` (archives, folders, mirrors), or else from `files`.

        Files already in the folder are never replaced. Whole downloads outlast a failure.
        """
        if not origins and not self.files:
            raise UserError(self.instructions(raw))
        if not origins and self.notice:
            lines = [f"{self.name}: {self.notice} Trying it all the same.", *self._other_ways(raw)]
            print("\n  ".join(lines), file=sys.stderr)
        work = raw / f".{self.name}.download"
        raw.mkdir(parents=True, exist_ok=True)
        with FileLock(raw / f".{self.name}.lock"):
            if not self.missing(raw):
                return
            draft = work / "draft"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            try:
                self._install(self._assemble(origins, work, draft), raw / self.folder)
            except UserError as error:
                lines = [f"{self.name}: {error}", *self._other_ways(raw)]
                raise UserError("\n  ".join(lines)) from None
            finally:
                shutil.rmtree(draft, ignore_errors=True)
                if not any(work.iterdir()):
                    work.rmdir()
            shutil.rmtree(work, ignore_errors=True)

    def _command(self, raw: Path) -> str:
        return f"oodbench data get {self.name} --data {shlex.quote(str(raw))}"

    def _other_ways(self, raw: Path) -> list[str]:
        return [
            *(f"From a third party's copy: {self._command(raw)} --from {c}" for c in self.copies),
            f"From a copy of your own: {self._command(raw)} --from ARCHIVE_FOLDER_OR_URL",
        ]

    def _assemble(self, origins: Sequence[str], work: Path, draft: Path) -> Path:
        """Return a folder in `work`, or a link, that has the expected layout."""
        wanted, tables = [], []
        for origin in origins:
            if hub.is_repository(origin):
                folder = hub.download_repository(origin, work)
                if ready := self._root(folder):
                    return ready
                tables += hub.find_tables(folder)
                packed = [f for f in folder.rglob("*") if f.name.endswith(archives.SUFFIXES)]
                wanted += [pair for file in sorted(packed) for pair in self._offered(str(file))]
            elif not is_url(origin) and (ready := self._root(Path(origin).expanduser())):
                return self._adopt(ready.resolve(), draft / "copy")
            elif found := self._own_tables(origin):
                tables += found
            else:
                wanted += self._offered(origin)
        for places, remote in wanted if origins else [([file.url], file) for file in self.files]:
            faults = []
            for place in places:
                try:
                    receive(place, remote, work, draft)
                    break
                except UserError as error:
                    faults.append(f"{place}: {error}.")
            else:
                if not (origins and remote.optional):
                    raise UserError("\n  ".join(faults))
                print(f"Going on without {faults[0]}", file=sys.stderr)
        if self.arrange:
            self.arrange(draft)
        if (
            self.from_tables
            and not self._root(draft)
            and (tables := tables + hub.find_tables(draft))
        ):
            (draft / self.name).mkdir(exist_ok=True)
            self.from_tables(tables, draft / self.name)
        if root := self._root(draft):
            return root
        names = ", ".join(sorted(path.name for path in draft.iterdir())[:8]) or "nothing"
        raise UserError(f"no folder in it holds {', '.join(self.expects)}. It has {names}.")

    def _own_tables(self, origin: str) -> list[Path]:
        """Return the tables at a user's path, unless the published files are there too."""
        path = Path(origin).expanduser()
        if is_url(origin) or any((path / file.name).is_file() for file in self.files):
            return []
        return hub.find_tables(path) if self.from_tables else []

    def _offered(self, origin: str) -> list[tuple[list[str], Remote]]:
        """Return the files at a user's origin, each with the places to try for it."""
        if not is_url(origin) and (path := Path(origin).expanduser()).is_dir():
            present = [file for file in self.files if (path / file.name).is_file()]
            if not present:
                archive = "".join(f", nor {file.name}" for file in self.files[-1:])
                raise UserError(f"{path} does not hold {', '.join(self.expects)}{archive}.")
            return [([str(path / file.name)], file) for file in present]
        given = Remote(origin, "" if is_url(origin) else Path(origin).name)
        if known := [file for file in self.files if file.name == given.name]:
            return [([origin], known[0])]
        if given.is_archive or given.name.endswith(hub.TABLES) or given.name in self.expects:
            return [([origin], given)]
        if not (is_url(origin) and self.files) or urlsplit(origin).query:
            return [([origin], Remote(origin, "archive.tar"))]
        # A mirror is a folder of the files, or it may be the one file under no telling name.
        itself = [origin] if len(self.files) == 1 else []
        return [([f"{origin.rstrip('/')}/{file.name}", *itself], file) for file in self.files]

    def _adopt(self, ready: Path, copy: Path) -> Path:
        self._verify_loose(ready)
        if (self.size or 0) > _LARGEST_COPY:
            print(f"Linking to {ready}, which must stay where it is.", file=sys.stderr)
            copy.symlink_to(ready, target_is_directory=True)
            return copy
        copy.mkdir()
        # Only what the layout names is copied: the folder may be a whole Downloads folder.
        tops = {pattern.split("/")[0] for pattern in (*self.expects, *self.extras)}
        for entry in {entry for top in tops for entry in _matches(ready, top)}:
            _copy(entry, copy / entry.name)
        return copy

    def _install(self, root: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_symlink() and not target.exists():
            target.unlink()
        if _is_empty_folder(target) and not target.is_symlink():
            target.rmdir()
        if not target.exists():
            root.rename(target)
            return
        for entry in root.iterdir():
            if _is_empty_folder(place := target / entry.name):
                place.rmdir()
            if place.exists():
                continue
            if root.is_symlink():
                place.symlink_to(entry.resolve())
            else:
                shutil.move(entry, place)
        if lacking := self._unmatched(target):
            raise UserError(f"{target} is in the way, and lacks {lacking[0]}. Move it elsewhere.")

    def _root(self, folder: Path) -> Path | None:
        """Return the shallowest folder, from `folder` down, that has the expected layout."""
        for depth in range(_DEEPEST_ROOT + 1):
            for candidate in sorted(folder.glob("*/" * depth)) if depth else [folder]:
                parts = candidate.relative_to(folder).parts
                hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
                if not hidden and candidate.is_dir() and not self._unmatched(candidate):
                    return candidate
        return None

    def _unmatched(self, folder: Path) -> list[str]:
        return [pattern for pattern in self.expects if not any(_matches(folder, pattern))]

    def _verify_loose(self, folder: Path) -> None:
        for file in self.files:
            for path in () if file.is_archive else _matches(folder, file.name.removesuffix(".gz")):
                try:
                    check_file(path, file)
                except UserError as error:
                    raise UserError(f"{path}: {error}. Delete it and get it again.") from None


def _copy(path: Path, copy: Path) -> None:
    """Copy content but not permissions, which may be read-only."""
    if not path.is_dir():
        shutil.copyfile(path, copy)
        return
    copy.mkdir()
    for entry in path.iterdir():
        _copy(entry, copy / entry.name)


def _matches(folder: Path, pattern: str) -> Iterator[Path]:
    yield from folder.glob(pattern)
    yield from folder.glob(f"{pattern}.gz")


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())
