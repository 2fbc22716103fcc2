"""Pages for many sequences that grow together, at a cost that does not depend on how many, or how far."""


class PageCounter:
    """Each sequence is `base + clock` tokens long, and opens a page at one tick in every `page_size`."""

    __slots__ = ("_opening", "_sequences", "page_size")

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self._sequences = 0
        # How many do, by the clock modulo `page_size`. Twice over, so that no walk has to wrap around.
        self._opening = [0] * (2 * page_size)

    def add(self, base: int) -> None:
        self._count(base, 1)

    def remove(self, base: int) -> None:
        self._count(base, -1)

    def growth(self, start: int, end: int) -> int:
        """Tokens, in whole pages, that they take while the clock goes from `start` to `end`."""
        size, opening = self.page_size, self._opening
        first = start % size
        pages = (end - start) // size * self._sequences
        for tick in range(first, first + (end - start) % size):
            pages += opening[tick]
        return pages * size

    def step(self, start: int) -> int:
        """`growth` for one tick."""
        return self._opening[start % self.page_size] * self.page_size

    def last_clock(self, start: int, free_tokens: int) -> int:
        """The furthest that the clock can go from `start` on `free_tokens`. Needs a sequence."""
        size, opening = self.page_size, self._opening
        laps, pages = free_tokens // size // self._sequences, free_tokens // size % self._sequences
        tick = start % size
        while (pages := pages - opening[tick]) >= 0:
            tick += 1
        return (start // size + laps) * size + tick

    def largest_step(self) -> int:
        """The most tokens that one tick of the clock ever takes."""
        return max(self._opening) * self.page_size

    def _count(self, base: int, sequences: int) -> None:
        tick = -base % self.page_size
        self._opening[tick] = self._opening[tick + self.page_size] = self._opening[tick] + sequences
        self._sequences += sequences
