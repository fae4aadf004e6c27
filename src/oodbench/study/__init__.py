"""The driver: it proposes trials, hands them to workers, and alone writes the database."""
