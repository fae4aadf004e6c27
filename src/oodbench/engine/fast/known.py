"""Telling torch's and oodbench's own code from a plugin's, on which no shortcut may be taken."""

from torch import nn

from oodbench.engine.fast.placement import has_own_forward

_KNOWN = ("torch.nn.", "oodbench.api.", "oodbench.builtin.", "oodbench.data.", "oodbench.engine.")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_known(*parts: object) -> bool:
    """Tell whether these objects, and all modules inside them, run only such code."""
    owners = [part for part in parts if isinstance(part, nn.Module)]
    modules = [module for owner in owners for module in owner.modules()]
    weights = [parameter for owner in owners for parameter in owner.parameters()]
    known = all(type(part).__module__.startswith(_KNOWN) for part in (*parts, *modules))
    hooked = any(getattr(one, kind, None) for one in (*modules, *weights) for kind in _HOOKS)
    return known and not hooked and not any(map(has_own_forward, modules))
