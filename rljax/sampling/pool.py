"""The host's record of one shard's pages: which text each holds, and who still needs it.

Cached pages form a prefix tree. Any path can be looked up in it, so branches share whatever they
have in common. A page that no branch uses stays cached until its room is needed.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

Tokens = tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Page:
    """A page in the prefix tree.

    Attributes:
      tokens: What it holds. Only a full page has children.
      users: Its children, plus the running branches that begin at it.
      hidden: The hidden state of its last token, where that was kept.
      ready: False while its prefill is still to run.
    """

    number: int
    tokens: Tokens
    parent: "Page | None"
    children: dict[Tokens, "Page"] = dataclasses.field(default_factory=dict)
    users: int = 0
    hidden: np.ndarray | None = None
    ready: bool = True


class Pool:
    """Pages 1 to `pages - 1`, of `size` tokens each."""

    def __init__(self, pages: int, size: int) -> None:
        self.size = size
        self.root = Page(0, (), None, users=1)
        self.free = list(range(pages - 1, 0, -1))
        self._unused: dict[Page, None] = {}  # Leaves without users, oldest first.

    def find(self, path: Tokens) -> list[Page]:
        """The cached pages along `path`. The one that ends it must have its hidden state."""
        found, page = [], self.root
        for start in range(0, len(path), self.size):
            child = page.children.get(path[start : start + self.size])
            last = start + self.size >= len(path)
            if child is None or (last and child.ready and child.hidden is None):
                break
            found.append(page := child)
        return found

    def closest(self, parent: Page, tokens: Tokens) -> tuple[Page, int]:
        """The computed child of `parent` that begins most like `tokens`, and for how many."""
        best = (parent, 0)
        for child in parent.children.values():
            if child.ready and child.tokens[0] == tokens[0]:
                same = [a == b for a, b in zip(child.tokens, tokens, strict=False)]
                shared = [*same, False].index(False)
                best = (child, shared) if shared > best[1] else best
        return best

    def take(self, count: int) -> list[int] | None:
        """Page numbers, evicting what is unused. None if running branches leave too few."""
        while len(self.free) < count and self._unused:
            page = next(iter(self._unused))
            del self._unused[page]
            assert page.parent is not None
            if page.parent.children.get(page.tokens) is page:
                del page.parent.children[page.tokens]
            self.free.append(page.number)
            self.release(page.parent)
        return [self.free.pop() for _ in range(count)] if len(self.free) >= count else None

    def add(self, parent: Page, tokens: Tokens, number: int) -> Page:
        """Enters a page under `parent`. It hides any older one of the same text."""
        page = parent.children[tokens] = Page(number, tokens, parent)
        self.hold(parent)
        self._unused[page] = None
        return page

    def keep(self, parent: Page, tokens: Tokens, numbers: Sequence[int]) -> Page:
        """Caches a branch's `tokens` after `parent`, and frees the pages it does not need."""
        left = list(numbers)
        for start in range(0, len(tokens), self.size):
            part = tokens[start : start + self.size]
            if part in parent.children:
                parent = parent.children[part]
                self.free.append(left.pop(0))
            else:
                parent = self.add(parent, part, left.pop(0))
        self.free += left
        return parent

    def hold(self, page: Page) -> None:
        """Keeps `page` and its ancestors until `release`."""
        page.users += 1
        self._unused.pop(page, None)

    def release(self, page: Page) -> None:
        """Undoes one `hold`."""
        page.users -= 1
        if page.users == 0:
            self._unused[page] = None
