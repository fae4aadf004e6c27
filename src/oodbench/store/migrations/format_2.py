"""From format 1, which oodbench 0.1 wrote."""

import ast
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from duckdb import DuckDBPyConnection

_GRID_KEY = re.compile(r"(?:^|, )([\w.-]+)=")
_TRAINED = "data_id IS NOT NULL"  # and not imported
_EARLY_CHECKPOINTS = (
    "oodbench 0.1 searched and selected among checkpoints from before the penalty, so this result "
    "may be that of ERM. Run it again for the method itself."
)


def migrate(connection: DuckDBPyConnection, old: Mapping[str, str]) -> dict[str, str]:
    connection.register("format_2_cells", _derived(connection, old))
    return dict(old) | {
        "cells": f"""
            SELECT old.*, grid::JSON AS grid, NULL::JSON AS class_names,
                score_splits::JSON AS score_splits, {_TRAINED} AS select_before_penalty,
                false AS unlabeled, if({_TRAINED}, 1, 2) AS ran_in_format
            FROM ({old["cells"]}) old JOIN format_2_cells USING (cell_id)""",
        "measures": f"""
            SELECT cell_id, metric, higher_is_better AND metric <> 'loss' AS higher_is_better,
                CASE WHEN metric = 'loss' THEN 'loss' WHEN higher_is_better THEN 'share'
                    ELSE '' END AS unit
            FROM (
                SELECT cell_id, higher_is_better, unnest(list_distinct(
                    [val_metric, id_metric, ood_metric, if({_TRAINED}, 'loss', NULL)]
                )) AS metric FROM ({old["cells"]})
            )""",
        "notes": f"""
            SELECT cell_id, 'early-checkpoints' AS kind, '{_EARLY_CHECKPOINTS}' AS message
            FROM ({old["cells"]}) SEMI JOIN (FROM ({old["trials"]}) WHERE penalty_from > 0)
            USING (cell_id) WHERE {_TRAINED}""",
        "trials": f"""
            SELECT *, NULL::BIGINT AS updates, NULL::BIGINT AS gradients,
                NULL::INTEGER AS micro_batch, NULL::VARCHAR AS weights_digest
            FROM ({old["trials"]})""",
        "scores": f"""
            SELECT *, NULL::DOUBLE AS val_score_a, NULL::DOUBLE AS val_score_b,
                NULL::DOUBLE AS id_score_a, NULL::DOUBLE AS id_score_b
            FROM ({old["scores"]})""",
        "predictions": """
            SELECT '' AS trial_id, 0::BIGINT AS step, '' AS split, 0::BIGINT AS "row",
                0::DOUBLE AS target, 0::DOUBLE AS prediction, 0::FLOAT AS confidence,
                0::DOUBLE AS score, 0::BIGINT AS entity, 0::BIGINT AS "group"
            LIMIT 0""",
    }


def _derived(connection: DuckDBPyConnection, old: Mapping[str, str]) -> object:
    import pyarrow as pa

    cells = connection.execute(
        f"SELECT cell_id, variant, definition, data_id, test_domain FROM ({old['cells']})"
    ).fetchall()
    splits = _score_splits(connection, old)
    rows = [
        {
            "cell_id": cell_id,
            "grid": json.dumps(_grid(variant, json.loads(definition) if data_id else None)),
            "score_splits": splits.get((data_id, test_domain)),
        }
        for cell_id, variant, definition, data_id, test_domain in cells
    ]
    columns = ("cell_id", "grid", "score_splits")
    return pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(columns, pa.string())))


def _grid(variant: str, definition: Mapping[str, Any] | None) -> dict[str, Any]:
    """Read 'key=value, key=value'. Only an import has no definition to give the values' types."""
    _, *parts = _GRID_KEY.split(variant)
    if definition is not None:
        return {key: definition[key] for key in parts[::2] if key in definition}
    return {key: _literal(text) for key, text in zip(parts[::2], parts[1::2], strict=True)}


def _literal(text: str) -> Any:
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError):
        return text


def _score_splits(
    connection: DuckDBPyConnection, old: Mapping[str, str]
) -> dict[tuple[str, str], str]:
    """Find the splits that give one trial's scores, for each dataset and held-out domain."""
    rows = connection.execute(
        f"""
        WITH examples AS (
            SELECT DISTINCT ON (data_id, cells.test_domain) data_id, cells.test_domain,
                cell_id, seed, trial_id, final_stage AS stage, val_metric, id_metric, ood_metric
            FROM ({old["cells"]}) cells JOIN ({old["trials"]}) USING (cell_id)
            WHERE status = 'done' AND data_id IS NOT NULL
            ORDER BY data_id, cells.test_domain, trial_id
        )
        SELECT data_id, test_domain, kind, split, any_value(role) = any_value(own_role),
            list(value ORDER BY step), list(score ORDER BY step)
        FROM (
            SELECT data_id, test_domain, cell_id, seed, trial_id, stage, step,
                unnest(['val', 'id', 'ood']) AS kind, unnest(['val', 'val', 'test']) AS own_role,
                unnest([val_metric, id_metric, ood_metric]) AS metric,
                unnest([val_score, id_score, ood_score]) AS score
            FROM examples JOIN ({old["scores"]}) USING (trial_id, stage)
        ) JOIN ({old["metrics"]}) USING (trial_id, stage, step, metric)
        LEFT JOIN ({old["splits"]}) USING (cell_id, seed, split)
        WHERE score IS NOT NULL AND value IS NOT NULL GROUP BY ALL ORDER BY ALL
        """
    ).fetchall()
    candidates = defaultdict(list)
    for data_id, test_domain, kind, *candidate in rows:
        candidates[data_id, test_domain, kind].append(candidate)
    found: dict[tuple[str, str], dict[str, list[str]]] = {}
    for (data_id, test_domain, kind), splits in candidates.items():
        named = found.setdefault((data_id, test_domain), {"val": [], "id": [], "ood": []})
        # Nearly every score is the mean over its role, and the others name one split.
        tries = [[split for split in splits if split[1]], *([split] for split in splits)]
        named[kind] = next(([name for name, *_ in some] for some in tries if _gives(some)), [])
    return {key: json.dumps(named | {"pooled": []}) for key, named in found.items()}


def _gives(splits: list[list[Any]]) -> bool:
    means = map(fmean, zip(*(values for _, _, values, _ in splits), strict=False))
    return bool(splits) and all(map(math.isclose, means, splits[0][-1]))
