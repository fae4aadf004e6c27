"""SAM, SOAP, Lion and Schedule-Free for oodbench."""

from oodbench.api import hookimpl


@hookimpl
def oodbench_optimizers() -> dict[str, str]:
    return {
        "sam": "oodbench_optimizers.sam:SAM",
        "soap": "oodbench_optimizers.soap:SOAP",
        "lion": "oodbench_optimizers.lion:Lion",
        "schedule-free": "oodbench_optimizers.schedule_free:ScheduleFree",
    }
