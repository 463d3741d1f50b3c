"""Chooses the arguments that a function of the user's is given."""

from collections.abc import Mapping
from inspect import Signature
from typing import Any

from realplan.runtime.data.readers import plain_name


def accepted_by(signature: Signature, offered: Mapping[str, Any]) -> dict[str, Any]:
    """Return the offered values that a function names, or all of them if it takes `**kwargs`.

    A column `Answer` also serves a parameter `answer`, unless another has exactly that name.
    """
    parameters = signature.parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    renamed = {plain_name(name): value for name, value in offered.items() if plain_name(name) in parameters}
    return renamed | {name: value for name, value in offered.items() if takes_all or name in parameters}
