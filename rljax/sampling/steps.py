"""The sampler's jitted programs: prefill given tokens, and decode a chunk of new ones.

Every array's leading axis is split over the data shards. Each shard has its own pool of pages, and
page and slot numbers count within the shard. Page 0 takes the writes that nobody reads.

The members of a mixed model share page numbers. The store has all their layers, one member after
the other, and a hidden state is all of theirs side by side.
"""

import functools
import itertools
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.sharding import NamedSharding

from rljax import sharding
from rljax.kernels.paged_attention import Pages, Span, attend_pages, page_shape
from rljax.kernels.softmax import MASKED, Partial, cap, product, weights_first
from rljax.kernels.tree_attention import Rule
from rljax.models import Model, costs, mixing
from rljax.models.decoder import Variables, unembedding
from rljax.sampling.draw import Drawn, draw
from rljax.sharding import constrain

Store = list[Pages]

# With more, turning the results back costs what `weights_first` saves.
_FEW_ROWS = 16
# Weights in a model. Fewer stay in the processor's cache, and a copy of more takes over 2 GB.
_WORTH_TRANSPOSING = range(10_000_000, 500_000_000)


class Pieces(NamedTuple):
    """B page-aligned pieces of given text. A piece sees the pieces before it in the same call.

    Attributes:
      tokens: [B, page size].
      first, stop: [B] the positions to compute, all within one page.
      table: [B, P] the pages of the piece's path.
    """

    tokens: Any
    first: Any
    stop: Any
    table: Any


class Slots(NamedTuple):
    """B branches being decoded, and G groups of up to M of them that read one prefix together.

    Attributes:
      hidden: [B, D] the state that predicts the next token.
      position: [B] of the next token.
      limit: [B] the position at which to stop. A slot is idle when it has reached it.
      keys: [B, 2] random key data.
      table: [B, P] the branch's pages from position `start` [B] on.
      seat: [B] group * M + member. It counts if `start` is above 0.
      members: [G, M] slot numbers.
      prefix_table: [G, P] the group's pages, which hold `prefix_length` [G] tokens.
    """

    hidden: Any
    position: Any
    limit: Any
    keys: Any
    table: Any
    start: Any
    seat: Any
    members: Any
    prefix_table: Any
    prefix_length: Any


def decoding_layout(model: Model, variables: Variables) -> Variables:
    """The types and places of `for_decoding`."""
    if model.mix is not None:
        return mixing.join(*map(decoding_layout, model.members, mixing.split(model, variables)))

    def describe(path: Any, x: Any, where: NamedSharding) -> jax.ShapeDtypeStruct:
        # Norm scales, biases and heads stay in the precision that the learner uses them in.
        dtype = model.decoder.dtype if x.ndim > 1 and path[0].key != "head" else x.dtype
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=where)

    placed = sharding.shardings(variables, model.mesh, sharding.DECODING)
    return jax.tree.map_with_path(describe, variables, placed)


def is_like(x: Any, like: jax.ShapeDtypeStruct) -> bool:
    """Whether `x` already has that type and place."""
    placed = not isinstance(x, jax.core.Tracer) and hasattr(x, "sharding")
    placed = placed and x.sharding.is_equivalent_to(like.sharding, x.ndim)
    return placed and x.dtype == like.dtype


# Not `jax.device_put`, which takes an array through the host when its shards must be joined.
@functools.partial(jax.jit, static_argnums=1)
def convert(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Casts, and then reshards."""
    return jax.lax.with_sharding_constraint(x.astype(like.dtype), like.sharding)


def _converted(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    return x if is_like(x, like) else convert(x, like)


def _sent(x: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    """To other devices. It is cut into their shards first, so that those travel whole."""
    here = like.update(sharding=NamedSharding(x.sharding.mesh, like.sharding.spec))
    return jax.device_put(_converted(x, here), like.sharding)


def for_decoding(model: Model, variables: Variables) -> Variables:
    """Casts and reshards on the device. An array that is already right is not copied."""
    # Members of a mix may share arrays, as adapters on one base do.
    made: dict[tuple[int, jax.ShapeDtypeStruct], jax.Array] = {}

    def once(x: jax.Array, to: jax.ShapeDtypeStruct) -> jax.Array:
        if (id(x), to) not in made:
            made[id(x), to] = _sent(x, to) if model.apart else _converted(x, to)
        return made[id(x), to]

    return jax.tree.map(once, variables, decoding_layout(model, variables))


def is_thin(model: Model, rows: int) -> bool:
    """Whether so many tokens are faster by `weights_first`."""
    plain = model.platform == "cpu" and model.mesh.size == 1 and model._item_bytes == 4
    return plain and rows <= _FEW_ROWS and costs.weights(model.config) in _WORTH_TRANSPOSING


def for_slots(model: Model, variables: Variables, slots: int) -> Variables:
    """`for_decoding`, and for a few slots on a CPU with the layers' kernels transposed."""
    variables = for_decoding(model, variables)
    if model.mix is not None or not is_thin(model, slots):
        return variables
    flat = traverse_util.flatten_dict(variables["params"])
    for path in [path for path in flat if path[-1] == "kernel"]:
        flat[*path[:-1], "transposed"] = flat.pop(path).T
    return {**variables, "params": traverse_util.unflatten_dict(flat)}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_store(model: Model, pages: int, page_size: int) -> Store:
    """A pool of `pages` pages per shard for each layer."""
    if model.mix is not None:
        return [x for member in model.members for x in empty_store(member, pages, page_size)]
    lanes = page_shape(model.platform, model.config.head_dim)[1]
    shape = (model._kv_heads, pages * sharding.row_shards(model.mesh), page_size, lanes)
    zeros = jnp.zeros(shape, model.decoder.dtype)
    return constrain([Pages(zeros, zeros) for _ in model.config.layers], "pool", model.mesh)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_pages(model: Model, store: Store, source: Any, target: Any) -> Store:
    """Copies pages `source` [B] onto `target` [B] in every layer."""
    rows, local = sharding.spec("rows", source.shape, model.mesh), jax.jit(Pages.copy)

    def copy(pages: Pages) -> Pages:
        pool = sharding.spec("pool", pages.keys.shape, model.mesh)
        run = sharding.per_shard(local, model.mesh, (pool, rows, rows), pool)
        return run(pages, source, target)

    return constrain([copy(pages) for pages in store], "pool", model.mesh)


def _forward(
    model: Model,
    variables: Variables,
    store: Store,
    tokens: jax.Array,
    positions: jax.Array,
    attend_locally: Any,
    tables: Any,
    others_read: jax.Array | None = None,
) -> tuple[jax.Array, Store]:
    if model.mix is not None:
        layers, states, store = iter(store), [], []
        for member, own in zip(model.members, mixing.split(model, variables), strict=True):
            part = list(itertools.islice(layers, len(member.config.layers)))
            hidden, part = _forward(member, own, part, tokens, positions, attend_locally, tables)
            states.append(hidden)
            store += part
            tokens = tokens if others_read is None else others_read
        return jnp.concatenate(states, -1), store

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, pages: Pages, window: int | None
    ) -> tuple[jax.Array, Pages]:
        heads, rows = (sharding.spec(kind, k.shape, model.mesh) for kind in ("heads", "rows"))
        pool = sharding.spec("pool", pages.keys.shape, model.mesh)
        local = functools.partial(attend_locally, model._rule(window))
        inputs = (heads, heads, heads, pool, rows)
        return sharding.per_shard(local, model.mesh, inputs, (heads, pool))(q, k, v, pages, tables)

    hidden, store = model._hidden_states(variables, tokens, positions, attend, store)
    return hidden, constrain(store, "pool", model.mesh)


def logits(model: Model, variables: Variables, hidden: jax.Array) -> jax.Array:
    """[B, V] from hidden states [B, D]."""
    if model.mix is not None:
        if model.mix.combine is None:
            return logits(model.members[0], variables, hidden[:, : model.config.width])
        ends = list(itertools.accumulate(member.config.width for member in model.members))
        tables = [unembedding(own) for own in mixing.split(model, variables)]
        each = mixing.member_logits(model, jnp.split(hidden, ends[:-1], -1), tables)
        return model.mix.combine(*each)
    weights = unembedding(variables)
    thin = is_thin(model, len(hidden))
    found = weights_first(weights, hidden) if thin else product("bd,vd->bv", hidden, weights)
    found = cap(constrain(found, "logits", model.mesh), model.config.logit_cap)
    return jnp.where(jnp.arange(len(weights)) < model.vocab_size, found, MASKED)


def prefill_tokens(model: Model) -> int:
    """How many are worth prefilling at once on a data shard."""
    return 128 if model.platform == "cpu" else 2048


def _piece_positions(pieces: Pieces) -> jax.Array:
    size = pieces.tokens.shape[1]
    return (pieces.first // size * size)[:, None] + jnp.arange(size)


@functools.partial(jax.jit, static_argnums=0)
def _attend_pieces(
    rule: Rule,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pages: Pages,
    pieces: Pieces,
) -> tuple[jax.Array, Pages]:
    size, kv_heads = k.shape[1:3]
    positions = _piece_positions(pieces)
    new = (positions >= pieces.first[:, None]) & (positions < pieces.stop[:, None])
    page = jnp.take_along_axis(pieces.table, positions[:, :1] // size, 1)[:, 0]
    pages = pages.fill(page, new, k, v)
    q = einops.rearrange(q, "b t (k r) d -> k b (t r) d", k=kv_heads)
    positions = jnp.repeat(positions, q.shape[2] // size, axis=1)
    span = Span(pieces.table, jnp.zeros_like(pieces.stop), pieces.stop)
    state = attend_pages(Partial.empty(q.shape), q, positions, pages, span, 4, rule)
    out = einops.rearrange(state.result(), "k b (t r) d -> b t (k r) d", t=size)
    return out.astype(q.dtype), pages


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(
    model: Model, variables: Variables, store: Store, pieces: Pieces
) -> tuple[Store, jax.Array]:
    """Caches the pieces, and returns the hidden state [B, D] of each one's last token."""
    positions = _piece_positions(pieces)
    hidden, store = _forward(
        model, variables, store, pieces.tokens, positions, _attend_pieces, pieces
    )
    last = (pieces.stop - 1) % pieces.tokens.shape[1]
    return store, constrain(jax.vmap(lambda x, i: x[i])(hidden, last), "rows", model.mesh)


@functools.partial(jax.jit, static_argnums=0)
def _attend_slots(
    rule: Rule,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pages: Pages,
    slots: Slots,
) -> tuple[jax.Array, Pages]:
    size, active = pages.keys.shape[2], slots.position < slots.limit
    own = jnp.where(active, slots.position - slots.start, 0)
    page = jnp.where(active, jnp.take_along_axis(slots.table, own[:, None] // size, 1)[:, 0], 0)
    pages = pages.write(page, own % size, k[:, 0], v[:, 0])
    q = einops.rearrange(q, "b 1 (k r) d -> k b r d", k=k.shape[2])
    repeats = q.shape[2]

    together = einops.rearrange(q[:, slots.members], "k g m r d -> k g (m r) d")
    positions = jnp.repeat(slots.position[slots.members], repeats, axis=1)
    span = Span(slots.prefix_table, jnp.zeros_like(slots.prefix_length), slots.prefix_length)
    start = Partial.empty(together.shape)
    shared = attend_pages(start, together, positions, pages, span, 8, rule)

    def seated(x: jax.Array, otherwise: jax.Array) -> jax.Array:
        x = einops.rearrange(x, "k g (m r) d -> k (g m) r d", r=repeats)
        return jnp.where(slots.start[:, None, None] > 0, x[:, slots.seat], otherwise)

    state = jax.tree.map(seated, shared, Partial.empty(q.shape))
    span = Span(slots.table, slots.start, slots.start + own + 1)
    state = attend_pages(state, q, slots.position[:, None], pages, span, 4, rule)
    return einops.rearrange(state.result(), "k b r d -> b 1 (k r) d").astype(q.dtype), pages


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4), donate_argnums=6)
def decode(
    model: Model,
    chunk: int,
    stop_ids: tuple[int, ...],
    top_k: int,
    top_p: float,
    variables: Variables,
    store: Store,
    slots: Slots,
    temperature: Any,
    spare: Any,
    first: Any = None,
) -> tuple[Store, Slots, Drawn]:
    """Draws and caches up to `chunk` tokens [chunk, B] for each slot.

    It returns early once no slot is active, or once `spare` slots of the batch are idle and could
    be refilled. A token's randomness comes from its branch's key and its position alone.
    `first` [B] are tokens to begin with.
    """
    mesh = model.mesh

    def uniform(key: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        return jax.random.uniform(jax.random.fold_in(key, position), (2,))

    def step(carry: tuple[Any, Store, Slots, Drawn]) -> tuple[Any, Store, Slots, Drawn]:
        i, store, slots, out = carry
        active = slots.position < slots.limit
        noise = jax.vmap(uniform)(slots.keys, slots.position)
        given = None if first is None else jnp.where(i == 0, first, -1)
        drawn = draw(
            logits(model, variables, slots.hidden), noise, temperature, top_k, top_p, given
        )
        tokens, positions = drawn.tokens[:, None], slots.position[:, None]
        stopped = jnp.isin(drawn.tokens, jnp.array(stop_ids, jnp.int32))
        closing = model.mix.closing if model.mix else None
        read = None if closing is None else jnp.where(stopped[:, None], closing, tokens)
        hidden, store = _forward(
            model, variables, store, tokens, positions, _attend_slots, slots, read
        )
        position = slots.position + active
        slots = slots._replace(
            hidden=jnp.where(active[:, None], hidden[:, 0], slots.hidden),
            position=position,
            limit=jnp.where(stopped, position, slots.limit),
        )
        return i + 1, store, slots, jax.tree.map(lambda x, new: x.at[i].set(new), out, drawn)

    def goes_on(carry: tuple[Any, Store, Slots, Drawn]) -> jax.Array:
        i, _, slots, _ = carry
        return (i < chunk) & ((slots.position >= slots.limit).sum() < spare)

    slots = constrain(slots, "rows", mesh)
    zeros = jnp.zeros((chunk, len(slots.position)))
    start = (jnp.int32(0), store, slots, Drawn(zeros.astype(jnp.int32), zeros, zeros, zeros))
    _, store, slots, out = jax.lax.while_loop(goes_on, step, start)
    return (
        constrain(store, "pool", mesh),
        constrain(slots, "rows", mesh),
        constrain(out, "steps", mesh),
    )
