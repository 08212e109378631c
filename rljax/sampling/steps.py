"""The sampler's jitted programs: prefill given tokens, and decode a chunk of new ones.

Every array's leading axis is split over the data shards. Each shard has its own pool of pages, and
page and slot numbers count within the shard. Page 0 takes the writes that nobody reads.
"""

import functools
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from rljax import sharding
from rljax.kernels.paged_attention import Pages, Span, attend_pages
from rljax.kernels.softmax import MASKED, Partial, cap, product
from rljax.models import Model
from rljax.models.decoder import Variables, hidden_states, unembedding
from rljax.sampling.draw import Drawn, draw
from rljax.sharding import ROWS

Store = list[Pages]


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


def _specs(model: Model) -> tuple[P, P]:
    """How a pool [K, pages, size, d] and activations [B, T, heads, d] are split."""
    axis = sharding.tensor_axis(model.mesh, model.config.kv_heads)
    return P(axis, ROWS), P(ROWS, None, axis)


def _placed(model: Model, store: Store) -> Store:
    return jax.lax.with_sharding_constraint(store, NamedSharding(model.mesh, _specs(model)[0]))


def for_decoding(model: Model, variables: Variables) -> Variables:
    """Casts and reshards on the device. An array that is already right is not copied."""

    def convert(x: jax.Array, where: NamedSharding) -> jax.Array:
        # Norm scales and biases stay in the precision that the learner uses them in.
        return jax.device_put(x.astype(model.decoder.dtype) if x.ndim > 1 else x, where)

    placed = sharding.shardings(variables, model.mesh, sharding.DECODING)
    return jax.tree.map(convert, variables, placed)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_store(model: Model, pages: int, page_size: int) -> Store:
    """A pool of `pages` pages per shard for each layer."""
    c = model.config
    shape = (c.kv_heads, pages * sharding.row_shards(model.mesh), page_size, c.head_dim)
    zeros = jnp.zeros(shape, model.decoder.dtype)
    return _placed(model, [Pages(zeros, zeros) for _ in c.layers])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_pages(model: Model, store: Store, source: Any, target: Any) -> Store:
    """Copies pages `source` [B] onto `target` [B] in every layer."""
    pool = _specs(model)[0]
    copy = sharding.per_shard(jax.jit(Pages.copy), model.mesh, (pool, P(ROWS), P(ROWS)), pool)
    return _placed(model, [copy(pages, source, target) for pages in store])


def _forward(
    model: Model,
    variables: Variables,
    store: Store,
    tokens: jax.Array,
    positions: jax.Array,
    attend_locally: Any,
    tables: Any,
) -> tuple[jax.Array, Store]:
    pool, heads = _specs(model)

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, pages: Pages, window: int | None
    ) -> tuple[jax.Array, Pages]:
        local = functools.partial(attend_locally, window, model.config.attention_cap)
        inputs = (heads, heads, heads, pool, P(ROWS))
        return sharding.per_shard(local, model.mesh, inputs, (heads, pool))(q, k, v, pages, tables)

    return hidden_states(model.decoder, variables, tokens, positions, attend, store)


def _piece_positions(pieces: Pieces) -> jax.Array:
    size = pieces.tokens.shape[1]
    return (pieces.first // size * size)[:, None] + jnp.arange(size)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attend_pieces(
    window: int | None,
    soft_cap: float | None,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pages: Pages,
    pieces: Pieces,
) -> tuple[jax.Array, Pages]:
    size, kv_heads = k.shape[1:3]
    positions = _piece_positions(pieces)
    new = (positions >= pieces.first[:, None]) & (positions < pieces.stop[:, None])
    page = jnp.where(new, jnp.take_along_axis(pieces.table, positions // size, 1), 0)
    k, v = (einops.rearrange(x, "b t k d -> (b t) k d") for x in (k, v))
    pages = pages.write(page.ravel(), positions.ravel() % size, k, v)
    q = einops.rearrange(q, "b t (k r) d -> k b (t r) d", k=kv_heads)
    positions = jnp.repeat(positions, q.shape[2] // size, axis=1)
    span = Span(pieces.table, jnp.zeros_like(pieces.stop), pieces.stop)
    state = attend_pages(Partial.empty(q.shape), q, positions, pages, span, 4, window, soft_cap)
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
    return _placed(model, store), jnp.take_along_axis(hidden, last[:, None, None], 1)[:, 0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attend_slots(
    window: int | None,
    soft_cap: float | None,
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
    shared = attend_pages(start, together, positions, pages, span, 4, window, soft_cap)

    def seated(x: jax.Array, otherwise: jax.Array) -> jax.Array:
        x = einops.rearrange(x, "k g (m r) d -> k (g m) r d", r=repeats)
        return jnp.where(slots.start[:, None, None] > 0, x[:, slots.seat], otherwise)

    state = jax.tree.map(seated, shared, Partial.empty(q.shape))
    span = Span(slots.table, slots.start, slots.start + own + 1)
    state = attend_pages(state, q, slots.position[:, None], pages, span, 2, window, soft_cap)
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
) -> tuple[Store, Slots, Drawn]:
    """Draws and caches up to `chunk` tokens [chunk, B] for each slot.

    It returns early once no slot is active, or once `spare` slots of the batch are idle and could
    be refilled. A token's randomness comes from its branch's key and its position alone.
    """
    config, weights = model.config, unembedding(variables)

    def uniform(key: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        return jax.random.uniform(jax.random.fold_in(key, position), (2,))

    def step(carry: tuple[Any, Store, Slots, Drawn]) -> tuple[Any, Store, Slots, Drawn]:
        i, store, slots, out = carry
        active = slots.position < slots.limit
        logits = cap(product("bd,vd->bv", slots.hidden, weights), config.logit_cap)
        logits = jnp.where(jnp.arange(len(weights)) < model.vocab_size, logits, MASKED)
        noise = jax.vmap(uniform)(slots.keys, slots.position)
        drawn = draw(logits, noise, temperature, top_k, top_p)
        tokens, positions = drawn.tokens[:, None], slots.position[:, None]
        hidden, store = _forward(model, variables, store, tokens, positions, _attend_slots, slots)
        position = slots.position + active
        stopped = jnp.isin(drawn.tokens, jnp.array(stop_ids, jnp.int32))
        slots = slots._replace(
            hidden=jnp.where(active[:, None], hidden[:, 0], slots.hidden),
            position=position,
            limit=jnp.where(stopped, position, slots.limit),
        )
        return i + 1, store, slots, jax.tree.map(lambda x, new: x.at[i].set(new), out, drawn)

    def goes_on(carry: tuple[Any, Store, Slots, Drawn]) -> jax.Array:
        i, _, slots, _ = carry
        return (i < chunk) & ((slots.position >= slots.limit).sum() < spare)

    slots = jax.lax.with_sharding_constraint(slots, NamedSharding(model.mesh, P(ROWS)))
    zeros = jnp.zeros((chunk, len(slots.position)))
    start = (jnp.int32(0), store, slots, Drawn(zeros.astype(jnp.int32), zeros, zeros))
    _, store, slots, out = jax.lax.while_loop(goes_on, step, start)
    return _placed(model, store), slots, out
