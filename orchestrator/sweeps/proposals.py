"""The settings that a search has proposed, and the next one."""

from collections.abc import Mapping
from statistics import fmean

from orchestrator.config.sweep import Search
from orchestrator.errors import InputError
from orchestrator.planning.axes import Space
from orchestrator.planning.trials import Setting, Trial, trials_of
from orchestrator.sweeps.search import is_within_ranges, learns_by, own_values, propose


class Proposals:
    def __init__(self, search: Search | None, space: Space, recorded: list[Setting]) -> None:
        if not all(is_within_ranges(each, space.ranges) for each in recorded):
            raise InputError(
                "the search no longer covers all the settings that it has tried; ranges can only "
                "grow, so undo that, or choose another --run-dir"
            )
        self._search, self._space = search, space
        self.settings = [own_values(each, space.ranges) for each in recorded]

    @property
    def has_more(self) -> bool:
        return self._search is not None and len(self.settings) < self._search.trials

    def trials(self) -> list[Trial]:
        return trials_of(self.settings, self._space)

    def next(self, merits: Mapping[str, float | None]) -> list[Trial]:
        """`merits` has the trials that have ended. One without counts as the worst so far."""
        assert self._search
        number, history = len(self.settings), []
        worst = min((merit for merit in merits.values() if merit is not None), default=0.0)
        for setting in self.settings if learns_by(self._search, number) else ():
            own = [merits[t.name] for t in trials_of([setting], self._space) if t.name in merits]
            if own:
                history.append((setting, fmean(worst if each is None else each for each in own)))
        self.settings.append(propose(self._search, self._space.ranges, number, history))
        return trials_of(self.settings[-1:], self._space)
