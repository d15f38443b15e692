"""Takes requests through the batcher and a cache as the scheduler does, on any model."""

import itertools
from dataclasses import dataclass, field

from v41.engine.batching.batcher import Batcher, Job
from v41.engine.prefix.identity import Maker
from v41.engine.prefix.reuse import Prompt

USER = 9999
"""The token that opens a user's message."""

STEP_SECONDS = 0.1

MAKER = Maker(
    name="a model",
    model="0" * 32,
    drafter=None,
    kv_layout="packed",
    device="cpu",
    tp=1,
    offloads=True,
    turned_off=(),
    results_version=1,
)


@dataclass(frozen=True)
class Served:
    cached: int
    reason: str
    tokens: list[int]  # the prompt and the reply


@dataclass(frozen=True)
class Ask:
    prompt: list[int]
    reply_tokens: int = 1  # any more are dropped
    salt: str | None = None
    steps: int | None = None  # it is cancelled once it has had a slot for so many
    reuse: bool = True
    sound: bool = True
    priority: int = 0
    arrival: int = 0  # the step before which it comes
    options: dict = field(default_factory=dict)  # of its job

    def job(self, name):
        prompt = Prompt.of(self.prompt, self.salt, USER, reuse=self.reuse)
        return Job(name, list(self.prompt), prompt, self.priority, **self.options)


def serve(cache, model, prompt, reply_tokens=1, *, following=None, **options):
    """Takes one request through the cache. The prompt `following` waits behind it meanwhile."""
    ask = Ask(prompt, reply_tokens, **options)
    if ask.steps == 0:  # as when it is cancelled while others run
        lookup = cache.begin(ask.job(0).prompt)
        cache.end(lookup.slot, prompt)
        cache.after_step(lookup.slot)
        return Served(lookup.cached_tokens, lookup.reason, prompt)
    return serve_all(cache, model, [ask], queued=following and Ask(following, salt=ask.salt))[0]


def serve_all(cache, model, asks, slots=1, queued=None, on_step=lambda step, jobs: None):
    """Takes requests through the cache, each from its arrival until it ends.

    `model` has `chunk`, `overtaking`, `context` and `engine`. It follows a step by `add(slot, prompt)`, `remove(slot)`,
    `prefill(chunk)`, which says whether it paused, and `decode(drafts, ahead)`, which gives each slot's tokens and
    drafts.
    """
    batcher = Batcher(slots, model.chunk, model.overtaking, model.context, cache)
    jobs = {ask.job(number): ask for number, ask in enumerate(asks)}
    ages, open_jobs = dict.fromkeys(jobs, 0), len(jobs)
    for number in itertools.count():
        for job in (job for job, ask in jobs.items() if ask.arrival == number):
            batcher.add(job)
        if queued and number == 0:
            batcher.add(queued.job("queued"))
        step = batcher.next_step()
        on_step(step, batcher.running)
        for slot in step.admitted:
            model.add(slot, batcher.running[slot].tokens)
        for slot, commands in step.commands.items():
            model.engine.apply(commands, slot)
        for slot in step.ended:
            model.remove(slot)
        paused = step.chunk is not None and model.prefill(step.chunk)
        for slot, (tokens, drafts) in (model.decode(step.round, step.ahead) if step.round else {}).items():
            job = batcher.running[slot]
            job.tokens, job.drafts = (job.tokens + tokens)[: len(jobs[job].prompt) + jobs[job].reply_tokens], drafts
        batcher.step_done(step, STEP_SECONDS, paused=paused)
        if not (open_jobs := open_jobs - len(step.ended)):
            return [Served(job.lookup.cached_tokens, job.lookup.reason, job.tokens) for job in jobs]
        for job in list(batcher.running.values()):
            ask, ages[job] = jobs[job], ages[job] + 1
            if ages[job] == ask.steps or len(job.tokens) == len(ask.prompt) + ask.reply_tokens:
                job.sound = ask.sound
                batcher.end(job)
