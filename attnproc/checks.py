"""Validation of arguments."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real


def check_number(name: str, value: object, maximum: float = math.inf) -> float:
    """Return `value` as a float, or raise a ValueError that names it unless it is finite and in [0, maximum]."""
    if (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and math.isfinite(value)
        and 0 <= float(value) <= maximum
    ):
        return float(value)
    expected = "a finite number >= 0" if maximum == math.inf else f"a number from 0 to {maximum}"
    raise ValueError(f"{name} must be {expected}, got {value!r}")


def check_integer(name: str, value: object, minimum: int, maximum: int) -> int:
    """Return a Python or NumPy integer as an int, or raise a ValueError unless it is in [minimum, maximum]."""
    if not isinstance(value, Integral) or isinstance(value, bool) or not minimum <= int(value) <= maximum:
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum}, got {value!r}")
    return int(value)


def suggest_name(name: object, known_names: Iterable[str]) -> str:
    """Return " (did you mean ...?)" with the known name closest to `name`, for an error message."""
    matches = difflib.get_close_matches(str(name), list(known_names), 1, cutoff=0)
    return f" (did you mean {matches[0]!r}?)" if matches else ""
