"""A user's own SQL on a study."""

from pathlib import Path

import duckdb
import pandas as pd

from oodbench.store.database import is_damage, reading
from oodbench.util.errors import UserError


def run_sql(folder: Path, sql: str) -> pd.DataFrame:
    """Return the result of a query that can neither change the study nor reach other files."""
    with reading(folder) as connection:
        try:
            if not connection.extract_statements(sql):
                raise UserError('The query is empty. Try: oodbench sql "SELECT * FROM trials"')
            return connection.execute(sql).df()
        except duckdb.Error as error:
            if is_damage(error):
                raise
            raise UserError(
                f"The query failed. {error}\n"
                "  Queries are read-only and see only the study. "
                'To list its tables and columns: oodbench sql "SHOW ALL TABLES"'
            ) from error
