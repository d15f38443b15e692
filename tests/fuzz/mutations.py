"""Ways to damage bytes and values. Each takes a `random.Random`."""

import math

EDGES = [0, 1, 2, 3, 31, 255, 2**15, 2**16 - 1, 2**24, 2**27, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1]
FLOATS = [0.0, -1.0, 1e-45, 1e38, math.inf, math.nan]
TEXTS = ["", " ", "../x", "\0", "é" * 300, "BF16", "F8_E4M3", "I64", "deepseek41", "1"]


def damaged(data, random, places=None):
    """`data` with edits, each shortly after one of `places` or anywhere. Half the time only one bit is flipped."""
    data, one_bit = bytearray(data), random.random() < 0.5
    for _ in range(1 if one_bit else random.randint(1, 3)):
        at = random.choice(places) + random.randrange(24) if places else random.randrange(len(data) + 1)
        match 3 if one_bit else random.randrange(8):
            case 0 | 1 | 2:
                width = random.choice([1, 4, 8])
                data[at : at + width] = (random.choice(EDGES) % 256**width).to_bytes(width, "little")
            case 3 | 4 if at < len(data):
                data[at] ^= 1 << random.randrange(8)
            case 5:
                del data[at : at + random.randint(1, 9)]
            case 6:
                data[at:at] = random.choice([random.randbytes(3), data[at : at + 20]])
            case _:
                del data[at:]
    return bytes(data)


def scalar(random):
    return random.choice(random.choice([EDGES, EDGES, [-1, -(2**31), True], FLOATS, TEXTS]))


def other_value(value, random):
    """A value to put in `value`'s place. A list mostly has just one item changed, dropped or repeated."""
    if isinstance(value, list) and value and random.random() < 0.7:
        at = random.randrange(len(value))
        item = random.choice({int: EDGES[:-2], float: FLOATS, str: TEXTS}.get(type(value[at]), [None]))
        return value[:at] + random.choice([[item], [item], [], [value[at]] * 2]) + value[at + 1 :]
    return [scalar(random)] * random.randint(1, 3) if random.random() < 0.2 else scalar(random)


def other_json(value, random):
    """The JSON `value`, with one value somewhere inside it changed or removed."""
    if not isinstance(value, dict) or not value or random.random() < 0.05:
        return random.choice([other_value(value, random)] * 8 + [None, {}])
    key = random.choice(sorted(value))
    rest = {name: item for name, item in value.items() if name != key}
    return rest if random.random() < 0.1 else rest | {key: other_json(value[key], random)}
