"""Whether two greedy replies to one prompt come from the same distributions.

Their text may differ with nothing wrong: resuming a cached prefix reorders sums, which can flip a near-tie, and all
after it is then another text. So log-probabilities are compared, up to and including the first token that differs.
"""

from collections.abc import Callable, Sequence
from math import inf, isfinite

from v41.checks.validate.client import RequestError
from v41.checks.validate.reply import Json, Reply
from v41.checks.validate.server import Server
from v41.checks.validate.wire import ScoredToken

NOT_JUDGED = "Greedy replies were not judged: without logprobs, a fault cannot be told from a near-tie."


async def scoring_fields(server: Server, alternatives: int) -> Json:
    """The request fields that make replies comparable, as far as the server takes them."""
    fields = await server.optional({"logprobs": True, "top_logprobs": alternatives})
    # Many tokens share a text; and without ids in it, vLLM drops an event that has no text, with its logprobs.
    return fields | await server.optional({"return_tokens_as_token_ids": True, "return_token_ids": True})


def require_finite(reply: Reply) -> None:
    if not all(isfinite(each.logprob) for each in reply.scored):
        raise RequestError("a token of the reply has a log-probability that is NaN or infinite")


def disagreement(idle: Reply, reply: Reply, tolerance: float, quote: Callable[[str], str]) -> str | None:
    """How `reply` disagrees with the idle server's, which must have log-probabilities; None if it agrees."""
    moved = drift(idle.scored, reply.scored)
    same_tokens = [each.token for each in idle.scored] == [each.token for each in reply.scored]
    if moved <= tolerance and (reply.text == idle.text or not same_tokens):
        return None
    by = f" by {moved:.3g} in log-probability" if isfinite(moved) and moved > tolerance else ""
    return f"the reply differs from the idle server's{by}: {quote(reply.text)!r} against {quote(idle.text)!r}"


def drift(first: Sequence[ScoredToken], second: Sequence[ScoredToken]) -> float:
    """The least change of a log-probability that explains both replies; infinite if none does."""
    worst = 0.0
    for one, other in zip(first, second, strict=False):
        if not (isfinite(one.logprob) and isfinite(other.logprob)):
            return inf
        if one.token == other.token:
            worst = max(worst, abs(one.logprob - other.logprob))
        else:
            return max(worst, _flip(one, other), _flip(other, one))
    return worst if len(first) == len(second) else inf


def _flip(choice: ScoredToken, rival: ScoredToken) -> float:
    """How far `choice`'s token must have moved to lose to `rival`'s, going by what the two list."""
    listed = {candidate.token: candidate.logprob for candidate in rival.top_logprobs or []}
    if max(listed.values(), default=-inf) > rival.logprob:
        return inf  # the rival did not take its own best token
    if choice.token in listed:
        return abs(choice.logprob - listed[choice.token])
    return max(0.0, choice.logprob - min(listed.values(), default=rival.logprob))
