"""Continues paths of tokens. The host gives out slots and pages between jitted chunks."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from rljax import hosts, jobs, sharding
from rljax.errors import InputError
from rljax.kernels.paged_attention import page_shape
from rljax.models import Model
from rljax.models.decoder import Variables
from rljax.sampling import steps
from rljax.sampling.draw import Sampling
from rljax.sampling.pool import Page, Pool
from rljax.sampling.shard import Branch, HasStop, Request, Sample, Shard, retire, seating

CHUNK = 16

# From the samples that have ended, by lane, and whether nothing is being decoded: to further
# requests by lane, and whether more may follow.
Exchange = Callable[[dict[int, Sample], bool], tuple[Mapping[int, Request], bool]]


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Holds a model and the sizes of its cache for sampling. `Sampler.plan` chooses them.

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
        if self.pages < self._table_width + 3:
            raise ValueError(f"{self.pages} pages cannot hold a branch of {self.max_length} tokens")
        # `max_length` may have been rounded up past the model's own positions, which no path uses.
        longest = min(self.max_length, self.model.config.max_positions)
        if (fewest := min(x.config.max_positions for x in self.model.members)) < longest:
            raise InputError(
                f"a model in the mix has {fewest} positions, and prompt and reply take {longest}"
            )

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
        size = page_shape(model.platform, model.config.head_dim)[0]
        slots = -(-branches // sharding.row_shards(model.mesh))
        wanted = slots * (-(-(typical_length or max_length) // size) + 1)
        width = -(-max_length // size)
        pages = max(min(wanted, affordable_pages(model, size)), width) + 3
        pieces = min(steps.prefill_tokens(model) // size, slots * width)
        group = min(group, slots)
        return cls(model, max_length, slots, group, pages, size, pieces, tuple(stop_ids))

    def mixing(self, model: Model) -> "Sampler":
        """Gives this sampler for a mix of its model, with fewer pages if the others need room."""
        most = max(affordable_pages(model, self.page_size), self._table_width) + 3
        return dataclasses.replace(self, model=model, pages=min(self.pages, most))

    @property
    def _table_width(self) -> int:
        """Pages on the longest path."""
        return -(-self.max_length // self.page_size)

    def _no_pieces(self) -> steps.Pieces:
        """The input of `steps.prefill`, with nothing to do."""
        zeros = functools.partial(_zeros, sharding.row_shards(self.model.mesh) * self.pieces)
        return steps.Pieces(zeros(self.page_size), zeros(), zeros(), zeros(self._table_width))

    def _idle_slots(self) -> steps.Slots:
        """The input of `steps.decode`, with nothing to do."""
        shards = sharding.row_shards(self.model.mesh)
        per_slot = functools.partial(_zeros, shards * self.slots)
        per_group = functools.partial(_zeros, shards * -(-self.slots // self.group))
        dtype = jnp.result_type(*(x.decoder.dtype for x in self.model.members))
        return steps.Slots(
            hidden=per_slot(sum(x.config.width for x in self.model.members)).astype(dtype),
            position=per_slot(),
            limit=per_slot(),
            keys=per_slot(2).astype(np.uint32),
            table=per_slot(self._table_width),
            start=per_slot(),
            seat=per_slot(),
            members=per_group(self.group),
            prefix_table=per_group(self._table_width),
            prefix_length=per_group(),
        )

    def start(self, variables: Variables) -> "Session":
        """Opens an empty cache for these weights. It is good until they change or are donated."""
        return Session(self, variables)


class _Work(NamedTuple):
    """Over all hosts: branches in slots, whether more wait, and the calls due before a chunk."""

    running: int
    waiting: bool
    copies: bool
    prefills: int
    forks: bool


class Session:
    """Samples from one set of weights, and keeps what it has computed.

    A node of a tree is named by its path of tokens. Whatever part of a path is cached, from an
    earlier prompt or sample, is not computed again; the rest is prefilled.

    With several hosts, all make the same calls and get the same results. Each keeps the records
    of its own data shards only, and follows only the paths that fall to them.
    """

    def __init__(self, sampler: Sampler, variables: Variables) -> None:
        self._sampler, model = sampler, sampler.model
        model._require_room(decoding=True)
        hosts.meet()
        self._variables = steps.for_slots(model, variables, sampler.slots)
        self._store = steps.empty_store(model, sampler.pages, sampler.page_size)
        self._teams = sharding.teams(model.mesh)
        self._shards = {
            s: Shard(Pool(sampler.pages, sampler.page_size), [None] * sampler.slots)
            for team, shards in self._teams.items()
            if jax.process_index() in team
            for s in shards
        }

    def generate(
        self,
        paths: Sequence[Sequence[int]],
        keys: jax.Array,
        max_new_tokens: int | Sequence[int],
        sampling: Sampling | None = None,
        has_stop: HasStop | Sequence[HasStop] = None,
    ) -> list[Sample]:
        """Continues each path with its own key from `keys` [len(paths) or more].

        `max_new_tokens` and `has_stop` are one for all, or one for each.
        There may be more paths than slots. Equal paths should be neighbours, to be read together.
        `has_stop(new tokens)` ends a branch early; once true, it must stay true as tokens follow.
        """
        return jobs.finish(self._generating(paths, keys, max_new_tokens, sampling, has_stop))

    def _generating(
        self,
        paths: Sequence[Sequence[int]],
        keys: jax.Array,
        max_new_tokens: int | Sequence[int],
        sampling: Sampling | None,
        has_stop: HasStop | Sequence[HasStop],
    ) -> jobs.Job[list[Sample]]:
        limits = np.broadcast_to(max_new_tokens, len(paths)).tolist()
        self._check(paths, limits)
        key_data = np.asarray(jax.random.key_data(keys))[: len(paths)]
        stops = has_stop if isinstance(has_stop, Sequence) else [has_stop] * len(paths)
        given = zip(map(tuple, paths), key_data, limits, stops, strict=True)
        requests = [(i, Request(*x)) for i, x in enumerate(given)]
        queues = self._queues(len(paths))
        samples: dict[int, Sample] = {}
        while True:
            for shards, waiting in queues:
                while waiting and self._admit(shards, *requests[waiting[0]]):
                    waiting.popleft()
            work = self._agree(any(waiting for _, waiting in queues))
            if not work.running:
                assert not work.waiting, "an empty pool always has room for one branch"
                break
            self._prepare(work)
            samples |= {i: x for i, (x, _) in self._decode(sampling or Sampling(), work).items()}
            yield True
        samples = {i: sample for part in hosts.gather(samples) for i, sample in part.items()}
        return [samples[i] for i in range(len(paths))]

    @property
    def _lanes(self) -> list[int]:
        """Those that this host must feed in `_serve`. Each slot of each data shard is a lane."""
        slots, me = self._sampler.slots, jax.process_index()
        shards = [s for team, own in self._teams.items() if min(team) == me for s in own]
        return [s * slots + i for s in shards for i in range(slots)]

    def _serve(self, exchange: Exchange, sampling: Sampling) -> jobs.Job[None]:
        """Continues paths as they come, until `exchange` has no more. Pauses after each chunk.

        A lane has one request at a time. Its last path stays cached for its next, unless the room
        is needed. Every host sees every lane's samples.
        """
        slots, ended = self._sampler.slots, dict[int, Sample]()
        waiting: dict[int, Request] = {}
        held: dict[int, Page] = {}
        idle = True

        def release(lane: int) -> None:
            if lane in held:
                self._shards[lane // slots].pool.release(held.pop(lane))

        def admit(lane: int) -> bool:
            shard, first = self._shards[lane // slots], lane - lane % slots
            release(lane)
            if self._admit([shard], lane, waiting[lane]):
                return True
            if any(shard.slots):
                return False
            for other in range(first, first + slots):  # Only what they hold is in the way.
                release(other)
            return self._admit([shard], lane, waiting[lane])

        while True:
            requests, more = exchange(ended, idle)
            self._check([x.path for x in requests.values()], [x.new for x in requests.values()])
            waiting |= {i: x for i, x in requests.items() if i // slots in self._shards}
            waiting = {lane: x for lane, x in waiting.items() if not admit(lane)}
            work, ended = self._agree(bool(waiting)), {}
            if work.running:
                self._prepare(work)
                for lane, (sample, page) in self._decode(sampling, work).items():
                    self._shards[lane // slots].pool.hold(page)
                    ended[lane], held[lane] = sample, page
                ended = {i: x for part in hosts.gather(ended) for i, x in part.items()}
            elif not more:
                break
            idle = work.running == len(ended) and not work.waiting
            yield work.running > 0
        for lane in list(held):
            release(lane)

    def _queues(self, count: int) -> list[tuple[list[Shard], collections.deque[int]]]:
        """For each team of hosts that this one is in: its shards, and its share of the paths."""
        queues, before, total = [], 0, sharding.row_shards(self._sampler.model.mesh)
        for shards in self._teams.values():
            parts = range(before, before := before + len(shards))
            if shards[0] in self._shards:
                share = (i for part in parts for i in hosts.share(count, part, total))
                queues.append(([self._shards[s] for s in shards], collections.deque(share)))
        return queues

    def _agree(self, waiting: bool) -> _Work:
        """What any host has to do. All must make the same calls, if only with nothing in them."""
        size, shards = self._sampler.page_size, self._shards.values()
        branches = [x for shard in shards for x in shard.slots if x is not None]
        needs = (
            waiting,
            any(shard.copies for shard in shards),
            max(-(-len(shard.pieces) // self._sampler.pieces) for shard in shards),
            any(x.hidden is None and len(x.path) % size for x in branches),
        )
        busy = {s: len(x.slots) - x.slots.count(None) for s, x in self._shards.items()}
        everyone = hosts.gather((busy, needs))
        running = sum({s: n for part, _ in everyone for s, n in part.items()}.values())
        return _Work(running, *map(max, zip(*(needs for _, needs in everyone), strict=True)))

    def _put(self, tree: Any) -> Any:
        """Arrays with a part for each data shard, of which this host has filled its own."""
        mesh = self._sampler.model.mesh

        def put(x: np.ndarray) -> jax.Array:
            where = NamedSharding(mesh, sharding.spec("rows", x.shape, mesh))
            return sharding.from_host(x, jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where))

        return jax.tree.map(put, tree)

    def _check(self, paths: Sequence[Sequence[int]], limits: Sequence[int]) -> None:
        # JAX clamps an index that is out of range, so nothing on the device would notice.
        capacity = self._sampler.max_length
        vocab = min(x.config.vocab_size for x in self._sampler.model.members)
        for i, (path, max_new_tokens) in enumerate(zip(paths, limits, strict=True)):
            if max_new_tokens < 1:
                raise InputError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
            if len(path) == 0 or min(path) < 0 or max(path) >= vocab:
                raise InputError(f"path {i} must have one or more ids from 0 to {vocab - 1}")
            if len(path) + max_new_tokens > capacity:
                raise InputError(
                    f"path {i} has {len(path)} tokens; with {max_new_tokens} new ones it exceeds "
                    f"the sampler's {capacity}"
                )

    def _admit(self, shards: list[Shard], index: int, request: Request) -> bool:
        """Gives a branch a slot and every page that it can need, so it never has to wait again."""
        path, key, new, has_stop = request
        size, limit = self._sampler.page_size, len(path) + new
        options = [(shard, shard.pool.find(path)) for shard in shards if None in shard.slots]
        for shard, pages in sorted(options, key=lambda option: -len(option[1])):
            pool, last = shard.pool, pages[-1] if pages else shard.pool.root
            missing = -(-len(path) // size) - len(pages)
            pool.hold(last)
            numbers = pool.take(missing + -(-limit // size) - len(path) // size)
            if numbers is not None:
                for number in numbers[:missing]:
                    pages.append(shard.queue(pages, path, number))
                prefix, own = pages[: len(path) // size], numbers[missing:]
                pool.hold(pages[-1])
                branch = Branch(index, path, key, limit, pages[-1], prefix, own, has_stop)
                shard.slots[shard.slots.index(None)] = branch
            pool.release(last)
            if numbers is not None:
                return True
        return False

    def _prepare(self, work: _Work) -> None:
        """Runs the queued prefills, then forks each new branch from the end of its path."""
        if work.copies:
            self._copy()
        for _ in range(work.prefills):
            self._prefill()
        for shard in self._shards.values():
            for branch in shard.slots:
                if branch is not None and branch.hidden is None:
                    branch.hidden = branch.origin.hidden
                    if len(branch.path) % shard.pool.size:
                        shard.pool.hold(branch.origin)
                        shard.copies.append((branch.origin, branch.own[0]))
        if work.forks:
            self._copy()

    def _copy(self) -> None:
        """One call is enough: a new branch copies at most one page before prefill and one after."""
        model = self._sampler.model
        pairs = _zeros(2, sharding.row_shards(model.mesh), self._sampler.slots)
        for s, shard in self._shards.items():
            for i, (source, target) in enumerate(shard.copies):
                pairs[:, s, i] = source.number, target
                shard.pool.release(source)
            shard.copies.clear()
        self._store = steps.copy_pages(model, self._store, *self._put(list(pairs.reshape(2, -1))))

    def _prefill(self) -> None:
        size, count = self._sampler.page_size, self._sampler.pieces
        pieces = self._sampler._no_pieces()
        pages = {}
        for s, shard in self._shards.items():
            for i, (page, first, table) in enumerate(shard.pieces[:count], s * count):
                pieces.tokens[i, : len(page.tokens)] = page.tokens
                pieces.first[i], pieces.stop[i] = first, first // size * size + len(page.tokens)
                pieces.table[i, : len(table)] = table
                pages[i] = page
            del shard.pieces[:count]
        self._store, found = steps.prefill(
            self._sampler.model, self._variables, self._store, self._put(pieces)
        )
        hidden = sharding.to_host(found)
        for i, page in pages.items():
            page.hidden, page.ready = hidden[i].copy(), True

    def _slots(self) -> steps.Slots:
        """The running branches as arrays. Those under one prefix sit together while seats last."""
        sampler, slots = self._sampler, self._sampler._idle_slots()
        groups = -(-sampler.slots // sampler.group)
        for s, shard in self._shards.items():
            seats: dict[int, int] = {}
            for g, members in enumerate(seating(shard.slots, sampler.group)[:groups]):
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

    def _decode(self, sampling: Sampling, work: _Work) -> dict[int, tuple[Sample, Page]]:
        """Decodes one chunk, and returns the samples that it ended, with their last pages."""
        sampler, before = self._sampler, self._slots()
        total = len(before.limit)
        spare = min(total, total - work.running + max(1, total // 8)) if work.waiting else total
        self._store, after, drawn = steps.decode(
            sampler.model,
            CHUNK,
            sampler.stop_ids,
            sampling.top_k,
            sampling.top_p,
            self._variables,
            self._store,
            self._put(before),
            np.float32(sampling.temperature),
            np.int32(spare),
        )
        results = (after.hidden, after.position, drawn)
        hidden, position, drawn = jax.tree.map(sharding.to_host, results)
        ended = {}
        for i, count in enumerate(position - before.position):
            shard, slot = self._shards.get(i // sampler.slots), i % sampler.slots
            if shard is None or (branch := shard.slots[slot]) is None:
                continue
            if np.isnan(drawn.logprobs[:count, i]).any():
                raise InputError("the model's logits are not finite: its weights are broken")
            branch.hidden = hidden[i]
            branch.tokens += drawn.tokens[:count, i].tolist()
            branch.logprobs += drawn.logprobs[:count, i].tolist()
            branch.entropies += drawn.entropies[:count, i].tolist()
            branch.certainties += drawn.certainties[:count, i].tolist()
            stop = self._stop(branch.tokens, count, branch.has_stop)
            if stop is not None or position[i] == branch.limit:
                ended[branch.index] = retire(shard.pool, branch, stop)
                shard.slots[slot] = None
        return ended

    def _stop(self, tokens: list[int], new: int, has_stop: HasStop) -> int | None:
        """How many of `tokens` to keep, if one of the last `new` stopped the branch."""
        if has_stop is not None and has_stop(tokens):
            lengths = range(len(tokens) - new + 1, len(tokens) + 1)
            return next(length for length in lengths if has_stop(tokens[:length]))
        return len(tokens) if tokens[-1] in self._sampler.stop_ids else None


def affordable_pages(model: Model, size: int) -> int:
    """How many pages of `size` tokens fit on a device beside the weights."""
    tensor, page_bytes = model.mesh.shape[sharding.TENSOR], 0
    for member in model.members:
        heads = member._kv_heads if member._kv_heads % tensor else member._kv_heads // tensor
        lanes = page_shape(member.platform, member.config.head_dim)[1]
        page_bytes += 2 * len(member.config.layers) * heads * lanes * size * member._item_bytes
    return int(model._working_bytes(decoding=True, otherwise=2e9) / page_bytes / (model.ahead + 1))


def _zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.int32)
