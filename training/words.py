"""Random words, numbers and passages, so that a reply can only be right by copying them."""

import string
from collections.abc import Callable

from training import lexicon
from training.dice import Dice
from v41.checks.validate import needle_task

_NEEDLE_WORDS = (
    *(*needle_task.ADJECTIVES, *needle_task.PEOPLE, *needle_task.VERBS, *needle_task.PLACES, *needle_task.KEYS),
)
_ONSETS = (*"bcdfghjklmnpqrstvwxyz", *"bcdlmnprst", "", "", "br", "ch", "dr", "fl", "gr", "qu", "sh", "sl", "st", "th")
_VOWELS = (*"aeiou" * 3, "y", "ai", "ea", "ou", "oo")
_CODAS = ("",) * 8 + (*"lmnrstdkpx", "ng", "ck")
_CHINESE = "你好世界我们今天明日中国北京上海山水风雨花朋友谢再见，"
_BEYOND_ASCII = "éèêáàâäåçíîñóôöøúûüßÉÖжд€£°→—–’“”…🙂"
_SCRIPTS = (range(0xC0, 0x180), range(0x391, 0x3CA), range(0x410, 0x450), range(0x3041, 0x3097), range(0x4E00, 0x9FA6))
_EMOJI = range(0x1F300, 0x1F650)
_WRAPPINGS = ('"{}"', '"{}"', '"{}!"', '"{}."', "({})", "'{}'", "“{}”", "`{}`", "*{}*", "[{}]")
_NUMERALS = ("{}:{}", "{}.{}", "{},{}", "{}-{}", "{}/{}", "${}.{}", "{}%", "{}th", "#{}", "{}°C", "{} + {}")


def invented(rng: Dice) -> str:
    syllables = rng.choice((1, 2, 2, 3))
    return "".join(rng.choice(_ONSETS) + rng.choice(_VOWELS) + rng.choice(_CODAS) for _ in range(syllables))


def word(rng: Dice) -> str:
    (words,) = rng.choices((lexicon.COMMON, lexicon.FUNCTION_WORDS, _NEEDLE_WORDS, ()), (50, 10, 15, 25))
    return rng.choice(words) if words else invented(rng)


def name(rng: Dice) -> str:
    return " ".join(rng.choice((word, invented))(rng).capitalize() for _ in range(rng.choice((1, 1, 1, 2))))


def city(rng: Dice) -> str:
    return rng.choice(lexicon.CITIES) if rng.random() < 0.2 else name(rng)


def digits(rng: Dice, count: int) -> str:
    """A string of `count` digits, often of few different ones, where a copy most easily loses its place."""
    alphabet = rng.sample(string.digits, rng.choice((2, 3, 4, 10, 10, 10, 10, 10)))
    return "".join(rng.choices(alphabet, k=count))


def number(rng: Dice, count: int) -> str:
    while (text := digits(rng, count)).startswith("0"):
        pass
    return text


def phrase(rng: Dice, most_words: int) -> str:
    def piece() -> str:
        kind = rng.random()
        text = number(rng, rng.randint(1, 4)) if kind < 0.06 else name(rng) if kind < 0.14 else word(rng)
        return text + "," * (rng.random() < 0.06)

    return " ".join(piece() for _ in range(rng.randint(1, most_words))).rstrip(",")


def sentence(rng: Dice, most_words: int, endings: str = "..!?") -> str:
    text = phrase(rng, most_words)
    return text[0].upper() + text[1:] + rng.choice(endings)


def prose(rng: Dice, sentences: int, echo: float = 0) -> str:
    """Sentences with the words, capitals and marks of English, and no sense.

    At each word, `echo` is the chance of saying earlier words again: a copy has to keep its place through those.
    """
    said: list[str] = []
    text = []
    for _ in range(sentences):
        start, length = len(said), rng.randint(2, 13)
        while len(said) < start + length:
            if said and rng.chance(echo):
                first = rng.randrange(len(said))
                said += said[first : first + rng.choice((1, 1, 2, 3))]
            else:
                said.append(_term(rng))
        *inner, last = said[start:]
        marks = rng.choices((" ", ", ", "; ", ": ", "-", " - ", "—", "... "), (176, 14, 2, 2, 3, 1, 1, 1), k=len(inner))
        line = "".join(term + mark for term, mark in zip(inner, marks, strict=True)) + last
        text += [line[0].upper(), line[1:], rng.choice(".....!?"), rng.choice((" ",) * 12 + ("\n", "\n\n"))]
    return "".join(text[:-1])


def _term(rng: Dice) -> str:
    kinds: dict[Callable[[], str], int] = {
        lambda: rng.choice(lexicon.FUNCTION_WORDS): 30,
        lambda: word(rng): 36,
        lambda: word(rng) + rng.choice(lexicon.SUFFIXES): 11,
        lambda: rng.choice(lexicon.PREFIXES) + word(rng): 2,
        lambda: "".join(filter(str.isalpha, token_run(rng, 3))).lower() or "a": 5,
        lambda: rng.choice(lexicon.CONTRACTIONS): 2,
        lambda: name(rng): 5,
        lambda: word(rng).upper(): 1,
        lambda: number(rng, rng.randint(1, 4)): 2,
        lambda: rng.choice(_NUMERALS).format(number(rng, rng.randint(1, 3)), digits(rng, rng.randint(2, 4))): 2,
        lambda: rng.choice(_WRAPPINGS).format(phrase(rng, 2)): 2,
        lambda: rng.choice(("{}@{}.com", "{}_{}", "{}/{}", "{}.{}")).format(word(rng), word(rng)): 1,
        lambda: word(rng) + rng.choice(_BEYOND_ASCII) + rng.choice(("", word(rng))): 1,
    }
    return rng.choices(list(kinds), list(kinds.values()))[0]()


def token_run(rng: Dice, most_tokens: int) -> str:
    """A run of random tokens, each as likely as any other at every place."""
    return "".join(rng.choices(rng.pieces, k=rng.randint(1, most_tokens))).strip() or "?"


def foreign(rng: Dice) -> str:
    script = rng.choice((*_SCRIPTS, _EMOJI))
    return " ".join("".join(map(chr, rng.choices(script, k=rng.randint(1, 4)))) for _ in range(rng.randint(1, 3)))


def passage(rng: Dice) -> str:
    kinds: dict[Callable[[], str], int] = {
        lambda: prose(rng, rng.choice((1, 1, 1, 2, 3))): 40,
        lambda: prose(rng, rng.choice((1, 1, 2)), echo=0.2): 22,
        lambda: prose(rng, rng.randint(3, 7)): 3,
        lambda: prose(rng, 1).lower()[:-1]: 6,
        lambda: phrase(rng, 4): 17,
        lambda: " ".join(needle_task.filler(rng, rng.randint(1, 8))): 5,
        lambda: code(rng): 2,
        lambda: rng.choice((foreign, foreign, noise))(rng): 5,
    }
    return rng.choices(list(kinds), list(kinds.values()))[0]()


def chinese(rng: Dice) -> str:
    return "".join(rng.sample(_CHINESE, rng.randint(2, 6)))


def code(rng: Dice) -> str:
    def atom() -> str:
        return rng.choice((rng.choice(string.ascii_lowercase), rng.choice(string.digits), word(rng)))

    def operation() -> str:
        return f"{atom()} {rng.choice('<>&+=-*')} {atom()}"

    head = rng.choice((f"if {operation()}:", f"while {operation()}:", f"def {word(rng)}():"))
    body = rng.choice((f'print("{operation()}")', f"return {operation()}", f'{atom()} = "{phrase(rng, 2)}"'))
    return f"{head}\n    {body}"


def noise(rng: Dice) -> str:
    return "".join(rng.choices(string.printable[:95] + _BEYOND_ASCII + _CHINESE, k=rng.randint(1, 16))).strip() or "?"
