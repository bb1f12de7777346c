"""Numbers as the text of a table's cell. What could not be measured is a dash."""

from collections.abc import Mapping
from typing import Any


def percent(rate: float | None) -> str:
    return "-" if rate is None else f"{100 * rate:.1f}"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def p_value(p: float | None) -> str:
    return "-" if p is None else f"{p:.4f}" if p >= 1e-4 else f"{p:.0e}"


def estimate(found: Mapping[str, Any] | None) -> str:
    """An estimate from `statistics` with its interval, such as `55.6% (43.3 to 67.2)`."""
    if found is None or found["value"] is None:
        return "-"
    shown, unit = (percent, "%") if found.get("percent") else (number, "")
    interval = "" if found["low"] is None else f" ({shown(found['low'])} to {shown(found['high'])})"
    return f"{shown(found['value'])}{unit}{interval}"
