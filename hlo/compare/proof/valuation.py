"""Reads rounded constants as the exact numbers that they stand for, so that 0.088388 is one over 11.3137."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import combinations_with_replacement

Valuation = dict[float, Fraction]  # For positive numbers. Any that it lacks stands for itself.

ROUNDINGS = 3  # How far a constant may be moved. One that was folded from two others has been rounded that often.
_MOST_COMBINED = 24  # Constants whose products are tried, since their number is the square of this.
_LARGEST_SHORT = 1000  # Numerator or denominator of a fraction that somebody may have written.


def valuations(errors: Mapping[float, float]) -> list[Valuation]:
    """`errors` has each constant with its relative rounding, which is 0 for one like 2 or 0.75.

    A root of a constant has no exact value. So a second valuation moves that number to the rounded root's square.
    """
    exact = {number: Fraction(number) for number, error in errors.items() if not error}
    roots: Valuation = {}
    for root in (number for number, error in errors.items() if error and not roots):
        for square in (Fraction(root) ** 2, Fraction(root) ** -2):
            if near := [each for each in errors if each not in (1, root) and _is_near(square, each, errors[root])]:
                roots |= {root: Fraction(root), near[0]: square}
    return [_completed(start, errors) for start in ([exact, exact | roots] if roots else [exact])]


def _completed(start: Valuation, errors: Mapping[float, float]) -> Valuation:
    """The finest constants go first, and each later one is what earlier ones give, if that is near enough."""
    valuation = dict(start)
    for number in sorted(errors.keys() - start.keys(), key=lambda number: (errors[number], number)):
        near = (each for each in _guesses(number, list(valuation.values())) if _is_near(each, number, errors[number]))
        valuation[number] = next(near, Fraction(number))
    return valuation


def _guesses(number: float, earlier: list[Fraction]) -> Iterator[Fraction]:
    yield from earlier
    yield from (1 / each for each in earlier)
    for a, b in combinations_with_replacement(earlier[:_MOST_COMBINED], 2):
        yield from (a * b, a / b, b / a, 1 / (a * b))
    if number < 1:  # As 0.9 is, and the 1/768 of a mean.
        yield from (Fraction(1, round(1 / Fraction(number))), Fraction(number).limit_denominator(_LARGEST_SHORT))


def _is_near(exact: Fraction, number: float, error: float) -> bool:
    return abs(exact / Fraction(number) - 1) <= ROUNDINGS * error
