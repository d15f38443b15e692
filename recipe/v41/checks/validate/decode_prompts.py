"""Requests for long replies on many subjects, so that each needs experts that the last did not."""

from random import Random

_LANGUAGES = ("Python", "Rust", "Go", "TypeScript", "C++", "Java")
_PROGRAMS = (
    *("a red-black tree", "a token-bucket rate limiter", "a parser for CSV with quoted fields", "a Sudoku solver"),
    *("Dijkstra's shortest paths", "a thread pool", "a Bloom filter", "a matcher for glob patterns"),
    *("a Huffman coder", "a ray tracer for spheres", "a diff of two texts", "a fast Fourier transform"),
    *("a double-entry ledger", "a scheduler for cron expressions", "a chess move generator", "a Markdown renderer"),
)
_RECORDS = (
    *("hotel bookings", "chemical elements", "bicycle spare parts", "hospital appointments", "volcanoes"),
    *("freight shipments", "jazz albums", "weather observations", "court cases", "garden plants", "network alerts"),
    *("football matches", "museum exhibits", "insurance claims", "soup recipes", "satellite launches"),
)
_SUBJECTS = (
    *("how tides work", "the fall of Constantinople", "why bread rises", "the causes of inflation"),
    *("how bees find their way", "the invention of the printing press", "what makes a contract binding"),
    *("life in a lighthouse", "how vaccines train the body", "the form of a fugue", "how glaciers shape valleys"),
    *("the ethics of lying", "training for a marathon", "the Silk Road", "how children learn to speak", "black holes"),
)
KINDS = ("code", "JSON", "prose")


def prompts(rng: Random, each: int) -> list[tuple[str, str]]:
    """Pairs of a kind and a prompt. The kinds take turns, and no subject comes twice."""
    drawn = (rng.sample(subjects, each) for subjects in (_PROGRAMS, _RECORDS, _SUBJECTS))
    return [
        pair
        for program, records, subject in zip(*drawn, strict=True)
        for pair in zip(
            KINDS,
            (
                f"Write {program} in {rng.choice(_LANGUAGES)}, with tests. Give only the code.",
                f"Write a JSON array of twenty {records}, each with six fields. Give only the JSON.",
                f"Write an essay of 800 words on {subject}, without lists or headings.",
            ),
            strict=True,
        )
    ]


def distinct_prompts(rng: Random, count: int) -> list[str]:
    """Any number of prompts. Once the subjects run out they come again, with a number that tells them apart."""
    drawn = [prompt for _, prompt in prompts(rng, len(_SUBJECTS))]
    return [drawn[at] if at < len(drawn) else f"Task {at}. {drawn[at % len(drawn)]}" for at in range(count)]
