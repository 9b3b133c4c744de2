"""A table of power by sample size, which draws itself."""

from typing import TYPE_CHECKING

import pandas as pd

from .figures import new_figure, shown_once

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class PowerCurve(pd.DataFrame):
    """A row for each size. Tables made from it are plain DataFrames."""

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """Power against the first factor's number of levels, with Monte Carlo intervals.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw.

        Examples
        --------
        >>> fit.power("so", levels={"subject": [20, 40, 60], "item": [16, 32]}).plot()
        """
        ax = new_figure(5.5, 3.8).subplots() if ax is None else ax
        table = pd.DataFrame(self).reset_index()
        varied = [name for name in self.index.names if table[name].nunique() > 1]
        across, *others = varied or self.index.names[:1]
        for sizes, rows in table.sort_values(across).groupby(others) if others else [((), table.sort_values(across))]:
            errors = [rows.power - rows.lower, rows.upper - rows.power]
            ax.errorbar(rows[across], rows.power, errors, marker="o", capsize=3, label=", ".join(map(str, sizes)))
        ax.set(ylim=(0, 1.02), xticks=table[across].unique(), ylabel="Power")
        ax.set_xlabel(f"Levels of {across}", parse_math=False)
        ax.set_title(self.attrs.get("test", ""), parse_math=False)
        ax.grid(axis="y", alpha=0.3)
        if others:
            ax.legend(title=f"Levels of {', '.join(others)}").get_title().set_parse_math(False)
        return shown_once(ax.figure.figure)
