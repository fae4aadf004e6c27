"""What several families of methods need."""

from typing import Generic, TypeVar

from oodbench.api import Algorithm, Objective, Task

Method = TypeVar("Method", bound=Algorithm)


class Configured(Objective, Generic[Method]):
    """An objective that reads its settings from its algorithm."""

    def __init__(self, task: Task, method: Method) -> None:
        super().__init__(task)
        self.method = method
