"""Pages for many sequences that grow together, in closed form."""

from bisect import bisect_left, insort


class PageCounter:
    """Each sequence is `base + clock` tokens long. Only where in its page it stands matters."""

    __slots__ = ("counts", "page_size", "phases")

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.phases: list[int] = []  # sorted
        self.counts = [0] * page_size  # of each phase

    def add(self, base: int) -> None:
        phase = (base - 1) % self.page_size
        insort(self.phases, phase)
        self.counts[phase] += 1

    def remove(self, base: int) -> None:
        phase = (base - 1) % self.page_size
        del self.phases[bisect_left(self.phases, phase)]
        self.counts[phase] -= 1

    def growth(self, start: int, end: int) -> int:
        """Tokens, in whole pages, that they take while the clock goes from `start` to `end`."""
        size, phases = self.page_size, self.phases
        laps = end // size - start // size
        crossings = bisect_left(phases, size - start % size) - bisect_left(phases, size - end % size)
        return (laps * len(phases) + crossings) * size

    def step(self, start: int) -> int:
        """`growth` for one tick."""
        size = self.page_size
        return self.counts[size - 1 - start % size] * size

    def last_clock(self, start: int, free_tokens: int) -> int:
        """The furthest that the clock can go from `start` on `free_tokens`. Needs a sequence."""
        size, phases = self.page_size, self.phases
        count = len(phases)
        pages = free_tokens // size + count - bisect_left(phases, size - start % size)
        return (start // size + pages // count + 1) * size - phases[count - 1 - pages % count] - 1

    def largest_step(self) -> int:
        """The most tokens that one tick of the clock ever takes."""
        return max(self.counts) * self.page_size
