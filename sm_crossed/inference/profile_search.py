"""Find where each of a batch of profiles has risen by a given amount."""

from collections.abc import Callable

import numpy as np

from ..support.types import Floats, Indices, Mask, record

MOST_ROUNDS = 25
MOST_SEARCHES = 4
# One Newton step from this near the wanted signed root leaves an error of about its square.
CLOSE = 2e-3


@record
class EndSearch:
    """Searches along a scale x on which ζ, the signed root of the rise, is nearly linear.

    Each member starts at its `centre`, and measures distance in its `unit`: a rough standard error, which is negative
    for a search downwards. `point` gives the rise and its slope in x. No search passes its `bound`.
    """

    point: Callable[[Indices, Floats, bool], tuple[Floats, Floats]]
    centres: Floats
    units: Floats
    bounds: Floats

    @property
    def _room(self) -> Floats:
        return (self.bounds - self.centres) / self.units

    def find(self, root: float, thorough: bool) -> Floats:
        """Each x at which ζ is `root`: the bound if it stays lower, or NaN if the search fails.

        An end that seems found is searched from other starts if `thorough`, in case a lower branch passes it.
        """
        room = self._room
        distances = np.minimum(root, room)
        settled = room <= 0
        for _ in range(MOST_SEARCHES):
            active = np.flatnonzero(~settled)
            settled[active] = self._follow(active, distances, root)
            is_inside = distances[active] < room[active]
            doubted = active[is_inside & (thorough | ~settled[active])]
            if not len(doubted):
                break
            rise, _ = self.point(doubted, self.centres[doubted] + self.units[doubted] * distances[doubted], True)
            settled[doubted] = abs(np.sqrt(rise.clip(0)) - root) < CLOSE
            if settled.all():
                break
        ends = np.where(distances < room, self.centres + self.units * distances, self.bounds)
        return np.where(settled, ends, np.nan)

    def _follow(self, members: Indices, distances: Floats, root: float) -> Mask:
        """Newton's method on ζ, within a bracket. Moves `distances`, and says which members arrived."""
        room = self._room
        active = members
        arrived = np.zeros(len(distances), dtype=bool)
        inside = np.zeros(len(distances))
        outside = np.full(len(distances), np.inf)
        for _ in range(MOST_ROUNDS):
            if not len(active):
                break
            here = distances[active]
            rise, slope = self.point(active, self.centres[active] + self.units[active] * here, False)
            zeta = np.sqrt(rise.clip(1e-12))
            is_short = zeta < root
            inside[active[is_short]] = here[is_short]
            outside[active[~is_short]] = here[~is_short]

            # Below the fit's own deviance there is no root to take, and the step is Newton's on the rise itself.
            wanted = np.where(rise > 0, (root - zeta) * 2 * zeta, root**2 - rise)
            newton = here + wanted / np.fmax(slope * self.units[active], 1e-9)
            newton = np.minimum(newton, np.minimum(4 * here, room[active]))
            is_bracketed = (inside[active] <= newton) & (newton < outside[active])
            arrived[active] = (abs(root - zeta) < CLOSE) | ((here >= room[active]) & is_short)
            middle = (inside[active] + np.minimum(outside[active], 4 * here)) / 2
            distances[active] = np.where(is_bracketed, newton, np.where(arrived[active], here, middle))
            active = active[~arrived[active] & (outside[active] - inside[active] > 1e-7)]
        return arrived[members]
