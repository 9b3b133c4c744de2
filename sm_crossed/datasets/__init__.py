"""Two synthetic data sets for examples. Neither holds a real observation."""

from importlib.resources import files

import pandas as pd

__all__ = ["reading_times", "vowel_quantity"]


def reading_times() -> pd.DataFrame:
    """Synthetic reading times of 42 subjects on 16 items, in a Latin square.

    Simulated in the design of Grodner and Gibson (2005, Experiment 1), then adjusted to give the model figures of
    Vasishth, Schad, Bürki and Kliegl's section 3.5. `so` is +1 for object relatives and -1 for subject relatives,
    `rawRT` is in milliseconds, and `logrt` is its logarithm.
    """
    return _read("reading_times.csv")


def vowel_quantity() -> pd.DataFrame:
    """Synthetic measurements of 17 subjects on 24 items, in 2,367 rows.

    Simulated and adjusted to give the figures of Quené's 2012 note on explained variance. `quantity` varies between
    items, and `HdistM1end` is the response.
    """
    return _read("vowel_quantity.csv")


def _read(name: str) -> pd.DataFrame:
    with files(__name__).joinpath(name).open("rb") as file:
        return pd.read_csv(file)
