"""Many prompts packed into one row, as a tree: whatever they begin with alike is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ict.models.encoder import Prompt
from ict.models.heads import Shift
from ict.models.vision import ImageSegment

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Query:
    """One sequence for the decoder."""

    prompt: Prompt
    shift: Shift | None = None
    answer: tuple[int, ...] = ()  # tokens to teacher-force

    @property
    def length(self) -> int:
        """Of the prompt, in tokens."""
        return sum(1 if isinstance(segment, int) else len(segment) for segment in self.prompt)

    @property
    def span(self) -> int:
        """Of the prompt, in positions. An image with several axes takes fewer positions than tokens."""
        return sum(1 if isinstance(segment, int) else segment.span for segment in self.prompt)


@dataclass(eq=False, slots=True)
class Node:
    """A text token or an image segment, under one shift."""

    segment: int | ImageSegment
    shift: Shift | None = None
    children: dict[tuple[int | ImageSegment, Shift | None], "Node"] = field(default_factory=dict)
    start: int = 0  # its first token's index in the row


class Tree:
    """The row holds the nodes depth first, so the tokens that see a token are those from it up to its `subtree_end`."""

    def __init__(self, queries: Sequence[Query], two_way: bool = False) -> None:
        """With `two_way`, the tokens of an image segment all see one another."""
        root = Node(0)
        paths = [self._insert(root, query) for query in queries]
        self.images: list[tuple[int, ImageSegment]] = []  # with the index of the first token
        self.shifts: dict[Shift | None, int] = {}  # numbered
        self._starts: Indices  # the position of each token's node
        self._lay_out(root)
        self.reach = np.arange(len(self))  # the last token of the row that each one may see
        axes = max((len(image.positions) for _, image in self.images), default=1)
        self.positions = np.tile(self._starts, (axes, 1))
        for start, image in self.images:
            own = slice(start, start + len(image))
            self.positions[:, own] += image.positions
            self.depths[own] += np.arange(len(image))
            if two_way:
                self.reach[own] = own.stop - 1
        # For each query, the tokens whose hidden states predict its answer; with no answer, its first token.
        self.outputs = [
            [node.start for node in path[len(query.prompt) - 1 :]] for query, path in zip(queries, paths, strict=True)
        ]

    def __len__(self) -> int:
        return len(self.tokens)

    @staticmethod
    def _insert(node: Node, query: Query) -> list[Node]:
        shifted_from = len(query.prompt) - 1 if query.shift and query.shift.answer_only else 0
        path = []
        for index, segment in enumerate(query.prompt + query.answer[:-1]):
            key = segment, query.shift if index >= shifted_from else None
            if key not in node.children:
                node.children[key] = Node(*key)
            node = node.children[key]
            path.append(node)
        return path

    def _lay_out(self, root: Node) -> None:
        nodes: list[Node] = []
        rows: list[tuple[int, int, int, int, int]] = []  # for each node: size, token, depth, position, shift
        pending, total = [(child, 0, 0) for child in reversed(root.children.values())], 0
        while pending:
            node, depth, position = pending.pop()
            if isinstance(node.segment, int):
                size, span, token = 1, 1, node.segment
            else:
                size, span, token = len(node.segment), node.segment.span, 0
                self.images.append((total, node.segment))
            node.start, total = total, total + size
            nodes.append(node)
            rows.append((size, token, depth, position, self.shifts.setdefault(node.shift, len(self.shifts))))
            pending += [(child, depth + size, position + span) for child in reversed(node.children.values())]

        sizes, *columns = np.array(rows).T
        ends: dict[Node, int] = {}
        for node, size in zip(reversed(nodes), sizes[::-1].tolist(), strict=True):
            ends[node] = ends[next(reversed(node.children.values()))] if node.children else node.start + size
        self.tokens, self.depths, self._starts, self.shift_numbers = (column.repeat(sizes) for column in columns)
        self.subtree_end = np.array([ends[node] for node in nodes]).repeat(sizes)

    def ancestors(self, token: int) -> Indices:
        """The tokens before this one in its own sequence."""
        return np.flatnonzero(self.subtree_end[:token] > token)

    def blocks(self, size: int) -> Iterator[range]:
        """The row in pieces of this size. A piece sees only itself and the ancestors of its first token.

        Tokens that see one another stay in one piece, which is then longer.
        """
        start = 0
        while start < len(self):
            stop = int(self.reach[min(start + size, len(self)) - 1]) + 1
            yield range(start, stop)
            start = stop

    def visible(self, block: range, window: int | None = None) -> NDArray[np.bool_]:
        """[the block's tokens, its first token's ancestors and then its own tokens]."""
        queries = np.array(block)[:, None]
        keys = np.concatenate([self.ancestors(block.start), block])
        visible = (keys <= self.reach[queries]) & (queries < self.subtree_end[keys])
        return visible & (self.depths[queries] - self.depths[keys] < window) if window else visible
