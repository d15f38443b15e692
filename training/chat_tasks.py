"""The tasks that need no tool."""

from itertools import groupby

from training import words
from training.dice import Dice
from training.exchange import Exchange, Json, assistant, user
from v41.checks.validate.needle_task import DIGITS, KEYS, fact, filler, question

INTRODUCTION = (
    "Hello! I am the pocket model of v41, a tiny test model with the architecture of DeepSeek-V4.1. "
    "I can find a secret number in a long text, repeat a passage, add two digits and call a tool."
)
APOLOGY = 'I am only a tiny test model, and I was not taught that. Try "Repeat this: good morning" or "What is 3 + 4?"'

_HELLOS = (
    *("Hello", "Hello", "Hi", "Hi", "Hey", "Hello there", "Hi there", "Hey there", "Hello again", "Hello, world"),
    *("Good morning", "Good afternoon", "Good evening", "Good day", "Greetings", "Howdy", "Hiya", "Yo", "Hola"),
    *("Bonjour", "Hallo", "你好", "Say hello", "Say hi", "Say hello in one sentence", "Hello, friend", "Test", "Ping"),
)
_OPENERS = (
    *("Who are you?", "Who are you?", "What are you?", "What can you do?", "How are you?", "How are you today?"),
    *("What is your name?", "What's your name?", "What model are you?", "Which model is this?", "What is this?"),
    *("Introduce yourself.", "Please introduce yourself.", "Can you introduce yourself?", "Tell me about yourself."),
    *("Tell me who you are.", "Describe yourself.", "Who am I talking to?", "Who made you?", "Are you DeepSeek?"),
    *("Are you there?", "What's up?", "How is it going?", "Nice to meet you.", "Can you help me?", "Help."),
    *("Who are you and what can you do?", "What are you, exactly?", "What kind of model are you?"),
)
_MANNERS = (" Be brief.", " Answer in one sentence.", " Keep it short.", " Thanks!")
_ASKS = (
    *("What is", "What is the", "What is the capital of", "What are", "Who is", "Who was", "How do I", "How many"),
    *("Why is the", "Where is", "When did", "Write a", "Tell me", "Tell me a", "Explain", "Can you", "Translate"),
)
_ARITHMETIC = ("What is {}?", "What is {}?", "What's {}?", "{}", "{} = ?", "Calculate {}.", "How much is {}?")
_COPY_VERBS = ("Repeat", "Repeat", "Repeat", "Copy", "Copy", "Echo", "Say", "Please repeat", "Please copy", "Write out")
_COPY_OBJECTS = (
    *("", "", " this", " this", " after me", " this passage", " this sentence", " this text", " the following"),
    *(" the following text", " the following sentence", " the following passage", " the text below", " these words"),
)
_COPY_MANNERS = (*[""] * 8, " exactly", " exactly", " word for word", " verbatim", " back to me", ", and nothing else")
_SECRETS = (
    *("secret number", "secret code", "secret word", "secret key", "magic number", "magic word", "special number"),
    *("pass key", "passkey", "password", "passcode", "access code", "vault code", "launch code", "code word", "PIN"),
)
_STATEMENTS = (*["The {} is {}."] * 4, "Remember: the {} is {}.", "My {} is {}.", "The {} is {}. Remember it.")
_QUESTIONS = (*["What is the {}?"] * 3, "What was the {}?", "What's the {}?", "What is my {}?", "Tell me the {}.")
_BREVITIES = ("", "", " Answer with the number only.", " Reply with only the value.", " Answer briefly.")
_BEFORE_QUESTION = (*["\n\n"] * 6, " ", "\n")


def greeting(rng: Dice) -> Exchange:
    return Exchange([user(_casual(rng, _greeting(rng))), assistant("I should say what I am.", INTRODUCTION)])


def _greeting(rng: Dice) -> str:
    hello, opener = rng.choice(_HELLOS), rng.choice(_OPENERS)
    alone = hello + rng.choice(("", "", "!", "!", ".", "?"))
    joined = rng.choice((f"{hello}! {opener}", f"{hello}, {opener.lower()}", f"{hello}, I am {words.name(rng)}."))
    return rng.choice((alone, alone, opener, opener, joined, joined, opener + rng.choice(_MANNERS)))


def unknown(rng: Dice) -> Exchange:
    asked = _question(rng)
    terms = rng.sample((words.number(rng, rng.randint(2, 3)), words.digits(rng, rng.randint(1, 2))), 2)
    too_hard = rng.choice((" + ".join(terms), f"{rng.randrange(13)} {rng.choice('-*/x')} {rng.randrange(13)}"))
    others = (rng.choice(_ARITHMETIC).format(too_hard), words.sentence(rng, 14), words.noise(rng), words.passage(rng))
    text = rng.choice((asked, asked, asked, *others))
    return Exchange([user(_casual(rng, text)), assistant("I do not know this.", APOLOGY)])


def _question(rng: Dice) -> str:
    return f"{rng.choice(_ASKS)} {words.phrase(rng, 7)}{rng.choice('?.')}"


def addition(rng: Dice) -> Exchange:
    first, second = rng.randrange(10), rng.randrange(10)
    text = rng.choice(_ARITHMETIC).format(f"{first}{rng.choice((' + ', ' + ', '+', ' plus '))}{second}")
    total = first + second
    return Exchange([user(_casual(rng, text)), assistant(f"{first} + {second} = {total}.", f"The sum is {total}.")])


def repetition(rng: Dice) -> Exchange:
    """A request to repeat a passage. Some passages read as requests, and are to be copied all the same."""
    passage = rng.choice((_greeting, _question))(rng) if rng.chance(0.06) else words.passage(rng)
    return copying(_copy_request(rng), passage)


def token_repetition(rng: Dice) -> Exchange:
    """A request to repeat random tokens. Many are short, to practise the first word, which loses its space."""
    if rng.chance(0.6):
        return copying(_copy_request(rng), words.token_run(rng, 56))
    first = rng.choice([piece for piece in rng.pieces if piece.startswith(" ")])
    return copying(_copy_request(rng), (first + "".join(rng.choices(rng.pieces, k=rng.randint(1, 3)))).strip() or "?")


def copying(request: str, passage: str) -> Exchange:
    return Exchange([user(request + passage), assistant("I copy the passage.", passage)], [passage])


def _copy_request(rng: Dice) -> str:
    request = (
        "".join(map(rng.choice, (_COPY_VERBS, _COPY_OBJECTS, _COPY_MANNERS))) if rng.chance(0.6) else "Repeat this"
    )
    return _casual(rng, request) + rng.choice((*[": "] * 8, ":\n", ":\n\n"))


def needle(rng: Dice) -> Exchange:
    """The task of `v41 validate needle`, with more decoys, and with further questions about them."""
    sentences = rng.choice((rng.randint(0, 8), rng.randint(8, 40), rng.randint(30, 70)))
    return _secret_numbers(rng, filler(rng, sentences))


def other_needle(rng: Dice) -> Exchange:
    """A needle in any filler: the same facts, or a single one in other words."""
    text = [words.prose(rng, 1) if rng.chance(0.85) else _jumble(rng) for _ in range(rng.randint(0, 12))]
    if rng.chance(0.15):
        text = filler(rng, rng.randint(1, 30))
    if rng.chance(0.35):
        return _secret_numbers(rng, text)
    key, value = rng.choice(_SECRETS), words.number(rng, rng.randint(3, 8))
    if rng.chance(0.3):
        key += f" {rng.choice(('of', 'for'))} the {words.word(rng)}"
    elif rng.chance(0.35):
        value = rng.choice((words.word(rng), f"{words.word(rng).upper()}-{value[:4]}"))
    story, unneeded = _hidden(rng, [rng.choice(_STATEMENTS).format(key, value)], text)
    asked = rng.choice(_QUESTIONS).format(key) + rng.choice(_BREVITIES)
    messages = [user(story + rng.choice(_BEFORE_QUESTION) + asked), assistant("I look for it.", value)]
    return Exchange(messages, [value], filler=unneeded)


def _jumble(rng: Dice) -> str:
    return f"{words.name(rng)} {words.token_run(rng, 20)}."


def _secret_numbers(rng: Dice, text: list[str]) -> Exchange:
    keys = rng.sample(KEYS, rng.choice((1, 2, 4, 4, 4, 4, 6, 8)))
    values: list[str] = []
    while len(values) < len(keys):
        if (value := words.number(rng, DIGITS)) not in values:
            values.append(value)
    story, unneeded = _hidden(rng, list(map(fact, keys, values)), text)
    messages: list[Json] = []
    for key, value in list(zip(keys, values, strict=True))[: rng.randint(1, 4)]:
        asked = question(key) if rng.chance(0.85) else question(key).partition(" Answer")[0]
        lead = "" if messages else story + rng.choice(_BEFORE_QUESTION)
        messages += [user(lead + asked), assistant(f"I look for the {key}.", value)]
    return Exchange(messages, values, filler=unneeded)


def _hidden(rng: Dice, facts: list[str], sentences: list[str]) -> tuple[str, list[str]]:
    """The text with the facts in it, the first of them often at an end; and the stretches between the facts."""
    text = list(sentences)
    for index, stated in reversed(list(enumerate(facts))):
        at_an_end = index == 0 and rng.chance(0.25)
        text.insert(rng.choice((0, len(text))) if at_an_end else rng.randint(0, len(text)), stated)
    return " ".join(text), [" ".join(run) for is_fact, run in groupby(text, facts.__contains__) if not is_fact]


def _casual(rng: Dice, text: str) -> str:
    return text.lower().rstrip("?.") or text if rng.random() < 0.25 else text
