"""Writes predicted figures with no more digits than the cost model supports. Measured ones keep theirs."""


def rough(value: float, limit: float | None = None) -> str:
    """Write a number with two significant digits, as in 0.45, 32 and 1,200.

    It gets more where two would put it on the wrong side of a limit, which it meets by being at most that.
    """
    roundings = (float(f"{value:.{digits}g}") for digits in range(2, 18))
    rounded = next(each for each in roundings if limit is None or (each <= limit) == (value <= limit))
    return f"{rounded:,.0f}" if rounded >= 10 and rounded.is_integer() else f"{rounded:,.15g}"


def rough_seconds(time_s: float) -> str:
    return f"{rough(time_s)} s"


def rough_gib(size_gib: float) -> str:
    """Write a size in GiB, without the unit. Memory is predicted more closely than time, so 139 does not become 140."""
    return f"{size_gib:,.0f}" if size_gib >= 10 else rough(size_gib)


def describe_need(size_gib: float, limit_gib: float) -> str:
    """Write a size that is set against a limit, so that rounding does not hide which is the larger."""
    is_hidden = size_gib > limit_gib and rough_gib(size_gib) == rough_gib(limit_gib)
    return f"{'just over' if is_hidden else 'about'} {rough_gib(size_gib)} GiB"
