"""Calling a tool and using its result: the kinds of request in `v41 validate tools`, with fresh values."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from training import words
from training.dice import Dice
from training.exchange import Exchange, Json, assistant, user
from v41.checks.validate.tool_cases import CASES

_TOOLS = {tool["function"]["name"]: tool for case in CASES for tool in case.tools}
_WEATHER_REQUESTS = (
    *("What is the weather in {}?", "What is the weather in {}?", "What's the weather in {}?", "Weather in {}?"),
    *("What is the weather like in {} today?", "How is the weather in {}?", "Tell me the weather in {}."),
    *("What's the weather like in {}?", "What is the weather in {} right now?", "What's the weather like in {} today?"),
    *("What is the temperature in {}?", "Is it raining in {}?", "Get the weather for {}.", "Check the weather in {}."),
)
_WEATHER_TOOLS = ("get_weather", "get_weather", "get_current_weather", "weather", "{}_weather", "weather_{}")
_ONE_VALUE_REQUESTS = (
    *("Call the tool with {value}.", "Use the tool on {value}.", "Look up {value}.", "Search for {value}."),
    *(
        "Call {tool} with {value}.",
        "Use the {tool} tool on {value}.",
        "Use {tool} to look up {value}.",
        "Find {value}.",
    ),
    *("What is the {noun} of {value}?", "Get the {noun} for {value}.", "What {noun} is it in {value}?"),
    *("Look up the {noun} of {value}.", "What's the {noun} of {value}?", "Tell me about {value}."),
)
_TWO_VALUE_REQUESTS = (
    *("Call the tool with {0} and {1}.", "Call {tool} with {0} and {1}.", "Add {0} and {1}.", "Multiply {0} by {1}."),
    *("Use the tool to {verb} {0} and {1}.", "What is {0} + {1}?", "What is {0} times {1}?", "What is {0} plus {1}?"),
)
_URGINGS = (*[""] * 6, " Use the tool.", " Use the tools.", " Please use a tool.")
_PARAMETER_PAIRS = (("a", "b"), ("a", "b"), ("x", "y"), ("first", "second"), ("num1", "num2"))
_DESCRIPTIONS = (
    *("Get the current weather in a city.", "Get the current weather in a given location", "The name of the city"),
    "The city and state, e.g. San Francisco, CA",
)
_NOUNS = ("price", "stock price", "time", "status", "population", "capital", "size", "value", "email", "age")
_RESULT_KEYS = ("code", "code", "result", "temperature", "weather", "time", "status", "value")
_SKIES = ("sunny", "cloudy", "rain", "snow", "windy", "clear")


@dataclass(frozen=True)
class _Request:
    text: str
    tool: str
    calls: list[Json]
    copies: list[str] = field(default_factory=list)
    unseen_parameters: list[str] = field(default_factory=list)


def tool_use(rng: Dice) -> Exchange:
    request = rng.choice(_REQUESTS)(rng)
    others = rng.sample(sorted(_TOOLS.keys() - {request.tool}), rng.choice((0, 0, 0, 0, 1, 1, 3)))
    names = rng.sample([request.tool, *others], len(others) + 1)
    return _round_trip(rng, request, [_TOOLS[name] for name in names])


def unseen_tool_use(rng: Dice) -> Exchange:
    """A call to a new tool, whose name and parameters have to be read from its schema."""
    return rng.choice((_unseen_weather, _unseen_weather, _one_value, _one_value, _two_values))(rng)


def _unseen_weather(rng: Dice) -> Exchange:
    """A weather request. If there are two tools, the one to call has `weather` in its name."""
    tool, city = rng.choice(_WEATHER_TOOLS).format(words.word(rng).lower()), words.city(rng)
    parameter, others = rng.choice((_identifier(rng), "city", "location")), []
    if rng.chance(0.2):
        others = [_schema(rng, words.invented(rng) + "_" + _identifier(rng), {words.invented(rng): "string"})]
    elif rng.chance(0.3):
        tool = _identifier(rng)
    return _unseen(rng, rng.choice(_WEATHER_REQUESTS).format(city), tool, {parameter: city}, others)


def _one_value(rng: Dice) -> Exchange:
    tool, number = _identifier(rng), int(words.number(rng, rng.randint(1, 6)))
    texts = (words.name(rng), words.city(rng), words.phrase(rng, 3), words.invented(rng)[:4].upper())
    value = number if rng.chance(0.3) else rng.choice(texts)
    text = rng.choice(_ONE_VALUE_REQUESTS).format(value=value, tool=tool, noun=rng.choice(_NOUNS))
    return _unseen(rng, text, tool, {_identifier(rng): value}, [])


def _two_values(rng: Dice) -> Exchange:
    tool = rng.choice((_identifier(rng), _identifier(rng), "add", "multiply"))
    first = _identifier(rng)
    while (second := _identifier(rng)) == first:
        pass
    parameters = rng.choice(_PARAMETER_PAIRS) if rng.chance(0.5) else (first, second)
    values = rng.sample(range(10 ** rng.randint(1, 4)), 2)
    text = rng.choice(_TWO_VALUE_REQUESTS).format(*values, tool=tool, verb=rng.choice(("add", "multiply", "compare")))
    return _unseen(rng, text, tool, dict(zip(parameters, values, strict=True)), [])


def _unseen(rng: Dice, text: str, tool: str, arguments: Json, others: list[Json]) -> Exchange:
    types = {
        name: "string" if isinstance(value, str) else rng.choice(("integer", "number"))
        for name, value in arguments.items()
    }
    tools = rng.sample([_schema(rng, tool, types), *others], len(others) + 1)
    request = _Request(text + rng.choice(_URGINGS), tool, [arguments], [*map(str, arguments.values())], [*arguments])
    return _round_trip(rng, request, tools)


def _identifier(rng: Dice) -> str:
    parts = [words.word(rng).lower() for _ in range(rng.choice((1, 1, 2, 2, 3)))]
    return "_".join(parts) if rng.chance(0.9) else parts[0] + "".join(map(str.title, parts[1:]))


def _schema(rng: Dice, tool: str, types: dict[str, str]) -> Json:
    """A tool's schema with the parameters in `types`, and at times an optional one that no call uses."""
    properties = {name: {"type": kind} | _description(rng, 0.35) for name, kind in types.items()}
    parameters: Json = {"type": "object", "properties": properties}
    if rng.chance(0.8):
        parameters["required"] = list(types)
        if rng.chance(0.25):
            unit = ("unit", {"type": "string", "enum": ["celsius", "fahrenheit"]})
            name, optional = rng.choice((unit, (_identifier(rng), {"type": rng.choice(("integer", "string"))})))
            properties.setdefault(name, optional)
    if rng.chance(0.15):
        parameters["additionalProperties"] = False
    function = {"name": tool} | _description(rng, 0.8) | {"parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if rng.chance(0.08) else {})}


def some_tools(rng: Dice) -> list[Json]:
    return rng.sample(list(_TOOLS.values()), rng.randint(1, 2))


def _description(rng: Dice, chance: float) -> Json:
    text = words.sentence(rng, 7, ".") if rng.chance(0.6) else rng.choice(_DESCRIPTIONS)
    return {"description": text} if rng.random() < chance else {}


def _round_trip(rng: Dice, request: _Request, tools: list[Json]) -> Exchange:
    calls = [
        {"id": str(index), "type": "function", "function": {"name": request.tool, "arguments": arguments}}
        for index, arguments in enumerate(request.calls)
    ]
    contents, values = zip(*(_result(rng) for _ in calls), strict=True)
    messages = [
        user(request.text),
        assistant("I need a tool.", "") | {"tool_calls": calls},
        *({"role": "tool", "tool_call_id": str(index), "content": text} for index, text in enumerate(contents)),
        assistant("The tool has answered.", f"The result is {' and '.join(values)}."),
    ]
    return Exchange(messages, [*request.copies, *values], tools, [request.tool, *request.unseen_parameters])


def _result(rng: Dice) -> tuple[str, str]:
    """What a tool returns, and the part of it to report."""
    number, degrees, sky = words.number(rng, rng.choice((1, 2, 3, 4, 6, 6, 6))), rng.randint(0, 40), rng.choice(_SKIES)
    weather = rng.choice((sky, f"{sky}, {degrees} C", f"{degrees} degrees and {sky}", f"{sky.title()}, {degrees}°C"))
    value = rng.choice((number, number, number, weather, weather, words.phrase(rng, 4), f"{degrees}.{number[:2]}"))
    key, kind = rng.choice((*_RESULT_KEYS, words.word(rng))), rng.random()
    if kind < 0.3:
        return value, value
    if kind < 0.75:
        as_number = value.replace(".", "", 1).isdigit() and not value.endswith("0") and kind < 0.5
        return json.dumps({key: json.loads(value) if as_number else value}, ensure_ascii=False), value
    if kind < 0.85:
        text = words.prose(rng, 1)
        return text, text.removesuffix(".")
    fields = [(rng.choice(("city", "location", words.word(rng))), words.city(rng)), ("unit", "celsius")]
    fields = [("temperature", degrees), (rng.choice(("condition", words.word(rng))), sky), (key + "s", value), *fields]
    whole = json.dumps(dict(rng.sample(fields, rng.choice((2, 2, 3)))), ensure_ascii=False)
    return whole, whole


def _weather(rng: Dice) -> _Request:
    city = words.city(rng)
    return _Request(rng.choice(_WEATHER_REQUESTS).format(city), "get_weather", [{"city": city}], [city])


def _two_cities(rng: Dice) -> _Request:
    cities = [words.city(rng), words.city(rng)]
    text = "What is the weather in {} and in {}?".format(*cities) + rng.choice(("", " Make both calls at once."))
    return _Request(text, "get_weather", [{"city": city} for city in cities], cities)


def _parcel(rng: Dice) -> _Request:
    parcel = words.number(rng, rng.randint(2, 6))
    text = f"Get the pickup code of parcel {parcel}{rng.choice(('', ' and tell it to me'))}."
    return _Request(text, "get_pickup_code", [{"parcel": int(parcel)}], [parcel])


def _time(rng: Dice) -> _Request:
    return _Request(rng.choice(("What time is it?", "Tell me the time.")), "get_time", [{}])


def _timer(rng: Dice) -> _Request:
    amount, unit = words.number(rng, rng.randint(1, 3)), rng.choice(("seconds", "minutes", "hours"))
    arguments = {"amount": int(amount), "unit": unit}
    return _Request(f"Set a timer for {amount} {unit}.", "set_timer", [arguments], [amount, unit])


def _lamp(rng: Dice) -> _Request:
    state, brightness = rng.choice(("on", "off")), rng.randint(1, 99) / 100
    text = f"Switch the lamp {state}, at a brightness of {brightness}."
    return _Request(text, "set_lamp", [{"on": state == "on", "brightness": brightness}], [str(brightness)])


def _sum(rng: Dice) -> _Request:
    terms = [rng.choice(("", "", "-")) + words.number(rng, rng.randint(1, 5)) for _ in range(rng.randint(2, 4))]
    text = f"Use the tool to add {', '.join(terms[:-1])} and {terms[-1]}."
    return _Request(text, "add_numbers", [{"numbers": list(map(int, terms))}], terms)


def _contact(rng: Dice) -> _Request:
    name, city, postcode = words.name(rng), words.city(rng), words.digits(rng, 5)
    text = f"Save the contact {name}. Its city is {city} and its postcode is {postcode}."
    arguments = {"name": name, "address": {"city": city, "postcode": postcode}}
    return _Request(text, "add_contact", [arguments], [name, city, postcode])


def _file(rng: Dice) -> _Request:
    path = f"{words.word(rng).lower()}.{rng.choice(('py', 'txt', 'md'))}"
    if rng.random() < 0.6:
        content = words.code(rng)
        text = f"Write exactly these two lines to {path}:\n\n{content}"
    else:
        content = words.chinese(rng)
        text = f"请把“{content}”写入文件 {path}。"
    return _Request(text, "write_file", [{"path": path, "content": content}], [path, content])


_REQUESTS: tuple[Callable[[Dice], _Request], ...] = (
    *(_weather, _weather, _two_cities, _parcel, _parcel, _time),
    *(_timer, _lamp, _sum, _contact, _file, _file),
)
