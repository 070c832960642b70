"""Intervals as text."""

MOST_DIGITS = 12


def format_interval(low: float, high: float, digits: int = 2, kind: str = "f") -> str:
    """Write an interval as in "0.71 to 0.80", with more digits where both ends would round to the same number."""
    while digits < MOST_DIGITS and float(f"{low:.{digits}{kind}}") == float(f"{high:.{digits}{kind}}"):
        digits += 1
    return f"{low:.{digits}{kind}} to {high:.{digits}{kind}}"
