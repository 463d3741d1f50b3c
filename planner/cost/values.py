"""Names what every cost formula takes and returns."""

from typing import Any, TypeAlias

# A number, or an array with one value for each candidate. numpy's stubs cannot follow broadcasting.
Values: TypeAlias = Any
