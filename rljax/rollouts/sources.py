"""Rollouts: sampled groups, demonstrations, and refilling until the groups are informative."""

import collections
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rljax import advantages
from rljax.batch import Batch
from rljax.data import TaskSource
from rljax.errors import InputError
from rljax.models import Tokenizer
from rljax.rollouts.generation import Generator, as_replies
from rljax.rollouts.prompts import Prompt
from rljax.rollouts.protocol import Context, Experience, Rollout, Shape, require

logger = logging.getLogger("rljax")


def groups(generator: Generator, prompts: Sequence[Prompt], count: int, seed: int) -> Rollout:
    """The policy's replies to the next `count` prompts, in shuffled epochs without end."""
    samples, new = generator.samples, generator.max_new_tokens
    if samples < 2:
        raise InputError(
            f"rollout.samples (replies per prompt) is {samples}: advantages compare the replies "
            "to one prompt, so it must be at least 2"
        )
    if generator.sampling.temperature == 0:
        raise InputError(
            "rollout.temperature is 0, which makes all replies to a prompt equal; "
            "use eval.temperature=0 for greedy evaluation"
        )
    order, lengths = TaskSource(len(prompts), seed), [len(prompt.ids) for prompt in prompts]
    tree = _large(lengths) + samples * new
    shape = Shape(max(lengths) + new, tree, count, generator.sampling.temperature)

    def update(cursor: np.ndarray, context: Context) -> tuple[Experience, np.ndarray]:
        chosen = [prompts[i] for i in order.take(int(cursor), count)]
        replies, found = generator(context.models["policy"], chosen, context.key)
        group_ids = [i // samples for i in range(len(found))]
        batch = Batch.from_replies(
            [chosen[i].ids.tolist() for i in group_ids],
            [sample.tokens for sample in found],
            group_ids,
            shape.length,
            [sample.logprobs for sample in found],
            [sample.finished for sample in found],
        )
        return Experience(batch, replies), np.asarray(cursor + count)

    return Rollout(_cursor, update, shape)


def demonstrations(
    tokenizer: Tokenizer, examples: Sequence[tuple[Prompt, list[int]]], count: int, seed: int
) -> Rollout:
    """The next `count` prompts with their given replies, in shuffled epochs without end."""
    order = TaskSource(len(examples), seed)
    lengths = [len(prompt.ids) + len(ids) for prompt, ids in examples]
    shape = Shape(max(lengths), _large(lengths), count)

    def update(cursor: np.ndarray, context: Context) -> tuple[Experience, np.ndarray]:
        chosen = [examples[i] for i in order.take(int(cursor), count)]
        replies = as_replies(tokenizer, [x for x, _ in chosen], [(ids, True) for _, ids in chosen])
        return Experience(as_batch(chosen, shape.length), replies), np.asarray(cursor + count)

    return Rollout(_cursor, update, shape)


def as_batch(examples: Sequence[tuple[Prompt, list[int]]], length: int) -> Batch:
    """Each example as a group of its own."""
    prompts = [prompt.ids.tolist() for prompt, _ in examples]
    return Batch.from_replies(prompts, [ids for _, ids in examples], range(len(examples)), length)


def dynamic_sampling(rollout: Rollout, max_rounds: int) -> Rollout:
    """Drops groups of equal rewards and draws more until the batch is full (DAPO, section 3.2).

    After `max_rounds` draws, the batch is filled up with groups that are not trained. Metrics are
    means over all that was drawn, so the filter does not bias the logged reward.
    """
    require(["rewards"], rollout.writes)
    if max_rounds < 1:
        raise InputError(f"max_rounds must be at least 1, not {max_rounds}")
    wanted = rollout.shape.groups

    def update(state: Any, context: Context) -> tuple[Experience, Any]:
        kept: list[Experience] = []
        dropped: list[Experience] = []
        metrics = collections.defaultdict(list)
        for rounds in range(1, max_rounds + 1):
            key = jax.random.fold_in(context.key, rounds)
            drawn, state = rollout.update(state, dataclasses.replace(context, key=key))
            for name, value in drawn.metrics.items():
                metrics[name].append(value)
            varies = np.asarray(_varies(drawn.batch.columns["rewards"], drawn.batch.group_ids))
            for group in range(wanted):
                members = np.flatnonzero(drawn.batch.group_ids == group)
                (kept if varies[members[0]] else dropped).append(_select(drawn, members))
            if len(kept) >= wanted:
                break
        else:
            logger.warning(
                "step %d: only %d of %d groups have unequal rewards after %d rounds of sampling",
                *(context.step + 1, len(kept), wanted, max_rounds),
            )
        parts = (kept + dropped)[:wanted]
        batch = jax.tree.map(lambda *x: np.concatenate(x), *(part.batch for part in parts))
        group_ids = np.repeat(np.arange(wanted, dtype=np.int32), [len(x.replies) for x in parts])
        batch = batch.replace(group_ids=group_ids, valid=batch.valid & (group_ids < len(kept)))
        means = {name: float(np.mean(values)) for name, values in metrics.items()}
        replies = [reply for part in parts for reply in part.replies]
        return Experience(batch, replies, means | {"sampling_rounds": rounds}), state

    return rollout._replace(update=update)


_varies = jax.jit(advantages.varies)


def _select(experience: Experience, rows: np.ndarray) -> Experience:
    batch = jax.tree.map(lambda x: np.asarray(x)[rows], experience.batch)
    return Experience(batch, [experience.replies[i] for i in rows])


def _cursor() -> np.ndarray:
    """How many tasks have been taken."""
    return np.zeros((), np.int64)


def _large(lengths: Sequence[int]) -> int:
    return int(np.quantile(lengths, 0.75))
