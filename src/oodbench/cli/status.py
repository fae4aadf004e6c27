"""`oodbench status`."""

import textwrap

import typer

from oodbench.cli.options import StudyOption, study_folder

app = typer.Typer()

_PROGRESS = """
SELECT c.dataset, c.test_domain AS test, c.model, c.algorithm, c.optimizer, c.variant,
    count(*) FILTER (status = 'done') AS done,
    count(*) FILTER (status = 'pruned') AS pruned,
    count(*) FILTER (status = 'diverged') AS diverged,
    count(*) FILTER (status = 'failed') AS failed,
    count(*) FILTER (status = 'running') AS running,
    greatest(coalesce(any_value(budget * len(seeds)), 0), count(trial_id)) AS planned
FROM cells c LEFT JOIN trials USING (cell_id)
GROUP BY c.cell_id, position, c.dataset, c.test_domain, c.model, c.algorithm, c.optimizer, c.variant
ORDER BY position, c.cell_id
"""
_FAILURES = """
SELECT error, list(
    format('{} ({} / {} / {} / {}, seed {})',
        trial_id, dataset, test_domain, algorithm, optimizer, seed)
    ORDER BY cell_id, seed, number
)
FROM trials WHERE status = 'failed' GROUP BY error ORDER BY error
"""


@app.command()
def status(study: StudyOption = None) -> None:
    """Show a study's progress, and each failure with its cause."""
    from oodbench.report.formats import render
    from oodbench.store import reading
    from oodbench.store.ownership import is_running

    folder = study_folder(study)
    with reading(folder) as connection:
        cells = connection.execute(_PROGRESS).df()
        failures = connection.execute(_FAILURES).fetchall()
    finished, planned = (cells.done + cells.pruned + cells.diverged).sum(), cells.planned.sum()
    state = "complete" if finished == planned else "stopped; `oodbench run` continues it"
    if is_running(folder):
        state = "running"
    else:
        cells = cells.rename(columns={"running": "interrupted"})
    unused = [name for name in cells if not cells[name].astype(bool).any() and name != "done"]
    print(render(cells.drop(columns=unused), "text").rstrip("\n"))
    print(f"{finished} of {planned} trials finished: {state}.")
    for error, trials in failures:
        print("\nFailed: " + "\n        ".join(trials))
        print(textwrap.indent(str(error).strip(), "  "))
