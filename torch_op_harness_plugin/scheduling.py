"""xdist's `load`, but with the cells of a case kept together. Other tests are dealt out as ever."""

import itertools
import re
from typing import Any

from xdist.scheduler import LoadScheduling  # type: ignore[import-untyped]

_CELL = re.compile(r"(.*?)(\w+)-(static|dynamic)-v[12]-(default|inference)(.*\])")


class LoadByCase(LoadScheduling):  # type: ignore[misc]
    """A worker gets whole cases while there are enough, and then v1 and v2 in pairs."""

    _is_sorted = False

    def _send_tests(self, node: Any, num: int) -> None:
        if not self._is_sorted:
            self._is_sorted = True
            cases = itertools.groupby(list(self.pending), self._case)
            self.pending[:] = [x for _, cells in cases for x in sorted(cells, key=self._speed)]
        if 0 < num < len(self.pending):
            unit = self._case
            cases_left = sum(1 for _ in itertools.islice(itertools.groupby(self.pending, unit), 99))
            unit = unit if cases_left > len(self.nodes) else self._pair
            last = unit(self.pending[num - 1])
            num += len(list(itertools.takewhile(lambda x: unit(x) == last, self.pending[num:])))
        super()._send_tests(node, num)

    def _case(self, index: int) -> object:
        cell = _CELL.fullmatch(self.collection[index])
        return cell.group(1, 5) if cell else index

    def _pair(self, index: int) -> object:
        cell = _CELL.fullmatch(self.collection[index])
        return cell.groups() if cell else index

    def _speed(self, index: int) -> tuple[bool, ...]:
        """The longest compiles go first, so that no worker is left alone with one at the end."""
        cell = _CELL.fullmatch(self.collection[index])
        if not cell:
            return ()
        is_v1 = f"-v1-{cell[4]}" in cell[0]
        return cell[2] == "aot_eager", cell[4] == "inference", cell[3] == "static", is_v1
