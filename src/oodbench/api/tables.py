"""Reading tables as people save them, for datasets. It loads without torch."""

from oodbench.data.tables.reading import cell_error, find_column, read_table, to_numbers

__all__ = ["cell_error", "find_column", "read_table", "to_numbers"]
