"""Quantities on the command line."""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence

KIB = 1024


def _quantity(text: str, units: Mapping[str, float], least: float, most: float, expected: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(\S*)\s*", text.lower())
    if match and match[2] in units and least <= (value := float(match[1]) * units[match[2]]) <= most:
        return value
    raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")


def size(text: str) -> int:
    """Bytes. As in tc, a prefix is a power of 1,024."""
    prefixes = {"k": KIB, "m": KIB**2, "g": KIB**3}
    units = {"": 1, "b": 1} | {p + end: scale for p, scale in prefixes.items() for end in ("", "b", "ib")}
    return round(_quantity(text, units, 1, KIB**3, "a size from 1 B to 1 GiB, such as 64k or 1MiB"))


def rate(text: str) -> float:
    """Bits per second."""
    if text.strip().endswith(("B/s", "Bps")):
        raise argparse.ArgumentTypeError(f"{text!r} is in bytes; give bits, such as 200Mbit/s")
    ends = ("", "bit", "bit/s", "bps", "b/s")
    units = {p + end: scale for p, scale in {"k": 1e3, "m": 1e6, "g": 1e9}.items() for end in ends}
    return _quantity(text, units, 1e6, 100e9, "a rate from 1 Mbit/s to 100 Gbit/s, such as 200Mbit/s")


def seconds(text: str) -> float:
    units = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}
    return 0.0 if text == "0" else _quantity(text, units, 0, 1, "a time up to 1 s with its unit, such as 10ms")


def count(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return read


def sizes(text: str) -> list[int]:
    return [size(part) for part in text.split(",")]


def some_of(names: Sequence[str]) -> Callable[[str], list[str]]:
    def read(text: str) -> list[str]:
        chosen = [part.strip().lower().replace("_", "-") for part in text.split(",")]
        for name in chosen:
            if name not in names:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(names)}")
        return chosen

    return read


def show_size(length: int) -> str:
    for name, scale in (("MiB", KIB**2), ("KiB", KIB)):
        if length % scale == 0:
            return f"{length // scale} {name}"
    return f"{length} B"
