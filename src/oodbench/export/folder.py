"""The folder that `oodbench export` writes. A model enters it only once it has been replayed."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import tomli_w

from oodbench.export.portable import LEGEND, PROGRAM, TOKENIZER, write_program
from oodbench.export.replay import Replay, replay
from oodbench.export.restoring import WrongModelError, advising, restore
from oodbench.export.trial import StoredTrial
from oodbench.store.journal import WEIGHTS
from oodbench.util.errors import UserError
from oodbench.util.files import replacing

SPEC = "spec.toml"


def write_spec(trial: StoredTrial, out: Path) -> list[Path]:
    """Write the spec that reruns the trial, and the tables that its algorithm saved."""
    text, tables = tomli_w.dumps(trial.rerun_spec()), sorted(trial.folder.glob("*.parquet"))
    names = (SPEC, WEIGHTS, PROGRAM, LEGEND, TOKENIZER, *(table.name for table in tables))
    is_ours = (out / SPEC).is_file() and (out / SPEC).read_bytes() == text.encode()
    if not is_ours and any((out / name).exists() for name in names):
        raise UserError(f"{out} already holds other files of those names. Name a new --out folder.")
    with replacing(out / SPEC) as draft:
        draft.write_bytes(text.encode())
    return [out / SPEC, *_copy(tables, out)]


def write_model(trial: StoredTrial, raw: Path, out: Path) -> tuple[list[Path], Replay]:
    """Return the files written. If there is no program, weights that may be sound still are."""
    weights = [trial.folder / WEIGHTS]
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=out) as name, advising(trial):
        draft = Path(name)
        try:
            restored = restore(trial, raw)
            replayed = replay(trial, restored, write_program(restored, draft))
        except WrongModelError:
            raise
        except UserError as error:
            _copy(weights, out)
            raise UserError(f"{error} There is no {PROGRAM}, only {out / WEIGHTS}.") from None
        files = [*_copy(weights, out), *(out / path.name for path in sorted(draft.iterdir()))]
        # The program goes last, so that where it is, all that it needs is too.
        for path in sorted(draft.rglob("*"), key=lambda path: path.name == PROGRAM):
            if path.is_file():
                (target := out / path.relative_to(draft)).parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
    return files, replayed


def _copy(files: Iterable[Path], out: Path) -> list[Path]:
    copies = []
    for file in files:
        with replacing(out / file.name) as draft:
            shutil.copyfile(file, draft)
        copies.append(out / file.name)
    return copies
