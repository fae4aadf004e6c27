"""All that a plugin may import.

What training needs is here, as listed in `names.py`. The modules `images`, `text`, `tables`,
`files`, `search` and `reports` hold the rest. Hooks, searches and reports load without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from oodbench.hooks import hookimpl as hookimpl
from oodbench.util.errors import UserError as UserError

if TYPE_CHECKING:
    from oodbench.api.names import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name.startswith("__") and name != "__all__":  # a tool that inspects modules
            raise AttributeError(name)
        return getattr(import_module("oodbench.api.names"), name)
