"""Continues paths of tokens. The host gives out slots and pages between jitted chunks."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from rljax import sharding
from rljax.errors import InputError
from rljax.models import Model
from rljax.models.decoder import Variables
from rljax.sampling import steps
from rljax.sampling.draw import Sampling
from rljax.sampling.pool import Page, Pool, Tokens

_CHUNK = 16

HasStop = Callable[[Sequence[int]], bool] | None


class Sample(NamedTuple):
    """The new tokens of one branch.

    Attributes:
      tokens: Up to and including the one that stopped it.
      logprobs, entropies: Per token, over the whole vocabulary at the sampling temperature.
      finished: False if it was cut off at the limit.
    """

    tokens: list[int]
    logprobs: np.ndarray
    entropies: np.ndarray
    finished: bool


@dataclasses.dataclass(frozen=True)
class Sampler:
    """The static side of sampling. `Sampler.plan` chooses the sizes.

    Attributes:
      max_length: The most tokens that a path and its continuation may have together.
      slots: Branches decoded at once, per data shard.
      group: The most branches that read one prefix together.
      pages: Pages per data shard, of `page_size` tokens each.
      pieces: Pages prefilled at once, per data shard.
      stop_ids: Tokens that end a branch.
    """

    model: Model
    max_length: int
    slots: int
    group: int
    pages: int
    page_size: int
    pieces: int
    stop_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.pages < self.table_width + 3:
            raise ValueError(f"{self.pages} pages cannot hold a branch of {self.max_length} tokens")

    @classmethod
    def plan(
        cls,
        model: Model,
        max_length: int,
        branches: int,
        *,
        group: int = 1,
        typical_length: int | None = None,
        stop_ids: Sequence[int] = (),
    ) -> "Sampler":
        """Sizes the cache for `branches` at once, `group` to a prompt, as far as memory allows."""
        c, on_cpu = model.config, jax.default_backend() == "cpu"
        size, prefill_tokens = (16, 128) if on_cpu else (64, 2048)
        slots = -(-branches // sharding.row_shards(model.mesh))
        split = model.mesh.shape["tensor"] if sharding.tensor_axis(model.mesh, c.kv_heads) else 1
        page_bytes = 2 * len(c.layers) * c.kv_heads * c.head_dim * size * model.item_bytes / split
        wanted = slots * (-(-(typical_length or max_length) // size) + 1)
        affordable = int(model.working_bytes(on_cpu=2e9) / page_bytes)
        width = -(-max_length // size)
        pages = max(min(wanted, affordable), width) + 3
        pieces = min(prefill_tokens // size, slots * width)
        group = min(group, slots)
        return cls(model, max_length, slots, group, pages, size, pieces, tuple(stop_ids))

    @property
    def table_width(self) -> int:
        """Pages on the longest path."""
        return -(-self.max_length // self.page_size)

    def start(self, variables: Variables) -> "Session":
        """An empty cache for these weights. It is good until they change or are donated."""
        return Session(self, variables)


@dataclasses.dataclass(eq=False)
class _Branch:
    """A path being continued. It reads the full pages `prefix` and writes to the pages `own`."""

    index: int
    path: Tokens
    key: np.ndarray
    limit: int
    origin: Page
    prefix: list[Page]
    own: list[int]
    hidden: np.ndarray | None = None
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    entropies: list[float] = dataclasses.field(default_factory=list)


class _Piece(NamedTuple):
    page: Page
    first: int
    table: list[int]


@dataclasses.dataclass
class _Shard:
    """One data shard's pages and slots, and the work queued for them."""

    pool: Pool
    slots: list[_Branch | None]
    pieces: list[_Piece] = dataclasses.field(default_factory=list)
    copies: list[tuple[Page, int]] = dataclasses.field(default_factory=list)


class Session:
    """Samples from one set of weights, and keeps what it has computed.

    A node of a tree is named by its path of tokens. Whatever part of a path is cached, from an
    earlier prompt or sample, is not computed again; the rest is prefilled.
    """

    def __init__(self, sampler: Sampler, variables: Variables) -> None:
        self._sampler, model = sampler, sampler.model
        self._variables = steps.for_decoding(model, variables)
        self._store = steps.empty_store(model, sampler.pages, sampler.page_size)
        self._shards = [
            _Shard(Pool(sampler.pages, sampler.page_size), [None] * sampler.slots)
            for _ in range(sharding.row_shards(model.mesh))
        ]

    def generate(
        self,
        paths: Sequence[Sequence[int]],
        keys: jax.Array,
        max_new_tokens: int,
        sampling: Sampling | None = None,
        has_stop: HasStop = None,
    ) -> list[Sample]:
        """Continues each path with its own key from `keys` [len(paths)].

        There may be more paths than slots. Equal paths should be neighbours, to be read together.
        `has_stop(new tokens)` ends a branch early; once true, it must stay true as tokens follow.
        """
        self._check(paths, max_new_tokens)
        key_data = np.asarray(jax.random.key_data(keys))
        waiting = collections.deque(enumerate(zip(map(tuple, paths), key_data, strict=True)))
        samples: dict[int, Sample] = {}
        while len(samples) < len(paths):
            while waiting and self._admit(waiting[0][0], *waiting[0][1], max_new_tokens):
                waiting.popleft()
            self._prepare()
            samples |= self._decode(sampling or Sampling(), has_stop, refill=bool(waiting))
        return [samples[i] for i in range(len(paths))]

    def _check(self, paths: Sequence[Sequence[int]], max_new_tokens: int) -> None:
        # JAX clamps an index that is out of range, so nothing on the device would notice.
        capacity, vocab = self._sampler.max_length, self._sampler.model.config.vocab_size
        if max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        for i, path in enumerate(paths):
            if len(path) == 0 or min(path) < 0 or max(path) >= vocab:
                raise InputError(f"path {i} must have one or more ids from 0 to {vocab - 1}")
            if len(path) + max_new_tokens > capacity:
                raise InputError(
                    f"path {i} has {len(path)} tokens; with {max_new_tokens} new ones it exceeds "
                    f"the sampler's {capacity}"
                )

    def _admit(self, index: int, path: Tokens, key: np.ndarray, max_new_tokens: int) -> bool:
        """Gives a branch a slot and every page that it can need, so it never has to wait again."""
        size, limit = self._sampler.page_size, len(path) + max_new_tokens
        options = [(shard, shard.pool.find(path)) for shard in self._shards if None in shard.slots]
        for shard, pages in sorted(options, key=lambda option: -len(option[1])):
            pool, last = shard.pool, pages[-1] if pages else shard.pool.root
            missing = -(-len(path) // size) - len(pages)
            pool.hold(last)
            numbers = pool.take(missing + -(-limit // size) - len(path) // size)
            if numbers is not None:
                for number in numbers[:missing]:
                    pages.append(self._queue(shard, pages, path, number))
                prefix, own = pages[: len(path) // size], numbers[missing:]
                pool.hold(pages[-1])
                branch = _Branch(index, path, key, limit, pages[-1], prefix, own)
                shard.slots[shard.slots.index(None)] = branch
            pool.release(last)
            if numbers is not None:
                return True
        return False

    def _queue(self, shard: _Shard, before: list[Page], path: Tokens, number: int) -> Page:
        """Queues the prefill of the page of `path` that follows the pages `before`."""
        pool, start = shard.pool, len(before) * shard.pool.size
        parent, tokens = before[-1] if before else pool.root, path[start : start + pool.size]
        source, shared = pool.closest(parent, tokens)
        # The last token is computed in any case, for its hidden state.
        shared = min(shared, len(tokens) - 1)
        if shared:
            pool.hold(source)
            shard.copies.append((source, number))
        page = pool.add(parent, tokens, number)
        page.ready = False
        shard.pieces.append(_Piece(page, start + shared, [p.number for p in before] + [number]))
        return page

    def _prepare(self) -> None:
        """Runs the queued prefills, then forks each new branch from the end of its path."""
        self._copy()
        while any(shard.pieces for shard in self._shards):
            self._prefill()
        for shard in self._shards:
            for branch in shard.slots:
                if branch is not None and branch.hidden is None:
                    branch.hidden = branch.origin.hidden
                    if len(branch.path) % shard.pool.size:
                        shard.pool.hold(branch.origin)
                        shard.copies.append((branch.origin, branch.own[0]))
        self._copy()

    def _copy(self) -> None:
        while any(shard.copies for shard in self._shards):
            pairs = np.zeros((2, len(self._shards), self._sampler.slots), np.int32)
            for s, shard in enumerate(self._shards):
                for i in range(min(len(shard.copies), self._sampler.slots)):
                    source, target = shard.copies.pop()
                    pairs[:, s, i] = source.number, target
                    shard.pool.release(source)
            self._store = steps.copy_pages(self._sampler.model, self._store, *pairs.reshape(2, -1))

    def _prefill(self) -> None:
        size, count = self._sampler.page_size, self._sampler.pieces
        zeros = functools.partial(_zeros, len(self._shards) * count)
        pieces = steps.Pieces(zeros(size), zeros(), zeros(), zeros(self._sampler.table_width))
        pages = {}
        for s, shard in enumerate(self._shards):
            for i, (page, first, table) in enumerate(shard.pieces[:count], s * count):
                pieces.tokens[i, : len(page.tokens)] = page.tokens
                pieces.first[i], pieces.stop[i] = first, first // size * size + len(page.tokens)
                pieces.table[i, : len(table)] = table
                pages[i] = page
            del shard.pieces[:count]
        self._store, found = steps.prefill(
            self._sampler.model, self._variables, self._store, pieces
        )
        hidden = np.asarray(found)
        for i, page in pages.items():
            page.hidden, page.ready = hidden[i].copy(), True

    def _slots(self) -> steps.Slots:
        """The running branches as arrays. Those under one prefix sit together while seats last."""
        sampler, model = self._sampler, self._sampler.model
        groups = -(-sampler.slots // sampler.group)
        per_slot = functools.partial(_zeros, len(self._shards) * sampler.slots)
        per_group = functools.partial(_zeros, len(self._shards) * groups)
        slots = steps.Slots(
            hidden=per_slot(model.config.width).astype(model.decoder.dtype),
            position=per_slot(),
            limit=per_slot(),
            keys=per_slot(2).astype(np.uint32),
            table=per_slot(sampler.table_width),
            start=per_slot(),
            seat=per_slot(),
            members=per_group(sampler.group),
            prefix_table=per_group(sampler.table_width),
            prefix_length=per_group(),
        )
        for s, shard in enumerate(self._shards):
            seats: dict[int, int] = {}
            for g, members in enumerate(_seating(shard.slots, sampler.group)[:groups]):
                prefix = [page.number for page in next(iter(members.values())).prefix]
                slots.members[s * groups + g, : len(members)] = list(members)
                slots.prefix_table[s * groups + g, : len(prefix)] = prefix
                slots.prefix_length[s * groups + g] = len(prefix) * sampler.page_size
                seats |= {slot: g * sampler.group + m for m, slot in enumerate(members)}
            for slot, branch in enumerate(shard.slots):
                if branch is not None:
                    i, skipped = s * sampler.slots + slot, len(branch.prefix) * (slot in seats)
                    table = [page.number for page in branch.prefix[skipped:]] + branch.own
                    slots.table[i, : len(table)] = table
                    slots.start[i], slots.seat[i] = skipped * sampler.page_size, seats.get(slot, 0)
                    slots.hidden[i], slots.keys[i] = branch.hidden, branch.key
                    slots.position[i] = len(branch.path) + len(branch.tokens)
                    slots.limit[i] = branch.limit
        return slots

    def _decode(self, sampling: Sampling, has_stop: HasStop, refill: bool) -> dict[int, Sample]:
        """Decodes one chunk, and returns the samples that it ended."""
        sampler, before = self._sampler, self._slots()
        total, idle = len(before.limit), int((before.limit == 0).sum())
        assert idle < total, "an empty pool always has room for one branch"
        spare = min(total, idle + max(1, total // 4)) if refill else total
        self._store, after, drawn = steps.decode(
            sampler.model,
            _CHUNK,
            sampler.stop_ids,
            sampling.top_k,
            sampling.top_p,
            self._variables,
            self._store,
            before,
            np.float32(sampling.temperature),
            np.int32(spare),
        )
        hidden, position, drawn = jax.device_get((after.hidden, after.position, drawn))
        ended = {}
        for i, count in enumerate(position - before.position):
            shard, slot = self._shards[i // sampler.slots], i % sampler.slots
            if (branch := shard.slots[slot]) is None:
                continue
            if np.isnan(drawn.logprobs[:count, i]).any():
                raise InputError("the model's logits are not finite: its weights are broken")
            branch.hidden = hidden[i]
            branch.tokens += drawn.tokens[:count, i].tolist()
            branch.logprobs += drawn.logprobs[:count, i].tolist()
            branch.entropies += drawn.entropies[:count, i].tolist()
            stop = self._stop(branch.tokens, count, has_stop)
            if stop is not None or position[i] == branch.limit:
                ended[branch.index] = _retire(shard.pool, branch, stop)
                shard.slots[slot] = None
        return ended

    def _stop(self, tokens: list[int], new: int, has_stop: HasStop) -> int | None:
        """How many of `tokens` to keep, if one of the last `new` stopped the branch."""
        if has_stop is not None and has_stop(tokens):
            lengths = range(len(tokens) - new + 1, len(tokens) + 1)
            return next(length for length in lengths if has_stop(tokens[:length]))
        return len(tokens) if tokens[-1] in self._sampler.stop_ids else None


def _seating(slots: list[_Branch | None], most: int) -> list[dict[int, _Branch]]:
    """Sets of up to `most` branches with the same prefix, by slot, those that save most first."""
    sets: dict[Page, list[dict[int, _Branch]]] = {}
    for slot, branch in enumerate(slots):
        if branch is not None and branch.prefix:
            same = sets.setdefault(branch.prefix[-1], [{}])
            if len(same[-1]) == most:
                same.append({})
            same[-1][slot] = branch
    found = [members for same in sets.values() for members in same]
    return sorted(found, key=lambda members: -sum(len(b.prefix) for b in members.values()))


def _retire(pool: Pool, branch: _Branch, stop: int | None) -> Sample:
    """Hands an ended branch's pages to the cache."""
    tokens = branch.tokens[:stop]
    unshared = (*branch.path[len(branch.prefix) * pool.size :], *tokens)
    page = pool.keep(branch.prefix[-1] if branch.prefix else pool.root, unshared, branch.own)
    if len(tokens) == len(branch.tokens) and branch.hidden is not None:
        page.hidden = branch.hidden.copy()
    pool.release(branch.origin)
    logprobs, entropies = np.array([branch.logprobs, branch.entropies], np.float32)[:, :stop]
    return Sample(tokens, logprobs, entropies, finished=stop is not None)


def _zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.int32)
