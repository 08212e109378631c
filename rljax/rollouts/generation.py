"""From prompts to scored replies: what training and evaluation share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rljax.models import Tokenizer
from rljax.models.decoder import Variables
from rljax.rewards import Reply, Scores
from rljax.rollouts.prompts import Prompt
from rljax.sampling import Sample, Sampler, Sampling


@dataclasses.dataclass(frozen=True)
class Generator:
    """Draws `samples` replies to each prompt."""

    sampler: Sampler
    tokenizer: Tokenizer
    sampling: Sampling
    samples: int
    max_new_tokens: int

    def __call__(
        self, variables: Variables, prompts: Sequence[Prompt], key: jax.Array
    ) -> tuple[list[Reply], list[Sample]]:
        """Replies in the order of their prompts. Each has a key of its prompt and its number."""
        paths = [prompt.ids.tolist() for prompt in prompts for _ in range(self.samples)]
        keys = _keys(key, len(prompts), self.samples)
        session = self.sampler.start(variables)
        found = session.generate(paths, keys, self.max_new_tokens, self.sampling)
        replies = [
            reply(self.tokenizer, prompts[i // self.samples], sample.tokens, sample.finished)
            for i, sample in enumerate(found)
        ]
        return replies, found


def reply(tokenizer: Tokenizer, prompt: Prompt, ids: list[int], finished: bool) -> Reply:
    """What rewards are shown of some ids."""
    rendered = tokenizer.render(prompt.ids.tolist())
    return Reply(prompt.task, tokenizer.decode(ids), ids, finished, rendered)


def stop_strings(
    tokenizer: Tokenizer, strings: Sequence[str]
) -> Callable[[Sequence[int]], bool] | None:
    """The sampler's `has_stop`. It looks at text, since a string can be split into many tokens."""
    if not strings:
        return None
    return lambda ids: any(string in text for text in [tokenizer.render(ids)] for string in strings)


def zero_unfinished(scores: Scores, replies: Sequence[Reply]) -> Scores:
    """Gives a total of 0 to the replies that were cut off. The parts stay as they were scored."""
    keep = np.array([reply.finished for reply in replies]) | np.isnan(scores.total)
    return scores._replace(total=np.where(keep, scores.total, np.float32(0)))


def summarise(scores: Scores, replies: Sequence[Reply]) -> dict[str, float]:
    """Means over the replies, those without a score left out."""
    named = {"reward": scores.total, **{f"reward/{name}": x for name, x in scores.parts.items()}}
    return {
        **{name: float(np.nanmean(x)) for name, x in named.items() if not np.isnan(x).all()},
        **{f"reward/{name}": value for name, value in scores.metrics.items()},
        "unscored": float(np.isnan(scores.total).mean()),
        "truncated": float(np.mean([not reply.finished for reply in replies])),
        "reply_tokens": float(np.mean([len(reply.ids) for reply in replies])),
    }


@functools.partial(jax.jit, static_argnums=(1, 2))
def _keys(key: jax.Array, prompts: int, samples: int) -> jax.Array:
    def one(i: jax.Array) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(key, i // samples), i % samples)

    return jax.vmap(one)(jnp.arange(prompts * samples))
