"""A cluster file: SLURM jobs to submit, or a scheduler that is already running."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from oodbench.plugin.settings import Settings
from oodbench.util.errors import UserError
from oodbench.util.tomlfile import read_toml, validate

_Word = Annotated[str, Field(pattern=r"^[\w.,:@+-]+$")]
_Line = Annotated[str, Field(pattern=r"^[^\n\r]+$")]


class Slurm(Settings):
    jobs: Annotated[int, Field(gt=0, le=10_000)] = 1
    """Jobs kept in the queue. Each is one worker."""
    partition: _Word | None = None
    account: _Word | None = None
    walltime: Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$")] = "04:00:00"
    """Of each job. One that reaches it is replaced, and its trial resumes."""
    cpus: PositiveInt = 4
    memory: Annotated[str, Field(pattern=r"^\d+[MGT]B?$")] = "16G"
    gpus: Annotated[NonNegativeInt, Field(le=1)] = 1
    """Of each job: 1 or 0."""
    directives: list[_Line] = Field(default_factory=list)
    """Further options of sbatch."""
    setup: list[str] = Field(default_factory=list)
    """Shell lines that run before the worker."""
    host: _Word | None = None
    """The name or address at which nodes reach this machine. Default: its host name."""
    port: Annotated[int, Field(ge=0, le=65_535)] = 0
    """The port at which they do, for a firewall. 0 is any free one."""


class Scheduler(Settings):
    address: Annotated[str, Field(pattern=r"^(tls|tcp)://")]
    ca_file: str | None = None
    cert: str | None = None
    key: str | None = None
    tls: bool = True

    @model_validator(mode="after")
    def _tls_unless_declined(self) -> Self:
        if self.tls != self.address.startswith("tls://"):
            raise ValueError(
                "the address must begin with tls://. Anyone who reaches a tcp:// scheduler can run "
                "code as you; to use one all the same, set tls = false"
            )
        if self.tls and not (self.ca_file and self.cert and self.key):
            raise ValueError("mutual TLS needs ca_file, cert and key")
        return self


class _File(Settings):
    slurm: Slurm | None = None
    scheduler: Scheduler | None = None


def read_cluster(path: Path) -> Slurm | Scheduler:
    try:
        file = validate(_File, read_toml(path))
        if file.slurm and not file.scheduler:
            return file.slurm
        if file.slurm or not file.scheduler:
            raise UserError("it needs either a [slurm] table or a [scheduler] table.")
        found = {}
        for key in ("ca_file", "cert", "key") if file.scheduler.tls else ():
            found[key] = str(path.parent / Path(getattr(file.scheduler, key)).expanduser())
            if not Path(found[key]).is_file():
                raise UserError(f"scheduler.{key}: there is no file {found[key]}.")
        return file.scheduler.model_copy(update=found)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
