"""Draws conversations that DeepSeek's library takes as they are, in the form of each API."""

import json

from tests.plugin.agents.apis import NUMBER, TEXT

_WORDS = (
    *("a", " word", "\n", "\n\n", "  ", "é", "中文", "🙂", "12345", '"', "\\", "\t", "<b>", "json", "\ufdd0", "x" * 40),
    *(
        "<think>",
        "</think>",
        "<｜User｜>",
        "<｜Assistant｜>",
        "｜DSML｜",
        "<｜end▁of▁sentence｜>",
        "<｜ref｜>",
        "<｜/box｜>",
    ),
)
_SCHEMAS = (
    {"type": "object"},
    {"type": "object", "properties": {"path": TEXT | {"description": "Où."}, "n": NUMBER}, "required": ["path", "n"]},
    {"properties": {"x": {"type": "number", "minimum": 1e-7}}, "type": "object", "additionalProperties": False},
    {"type": "object", "properties": {"all": {"type": "array", "items": TEXT, "maxItems": 3}}, "required": ["all"]},
)
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Drawer:
    def __init__(self, draw):
        self.draw = draw
        self.calls = 0

    def some(self, make, least=0, most=3):
        return [make() for _ in range(self.draw.randint(least, most))]

    def maybe(self, **fields):
        return {name: value for name, value in fields.items() if self.draw.random() < 0.5}

    def text(self, least=0):
        return "".join(self.some(lambda: self.draw.choice(_WORDS), least, 5))

    def content(self, kind="text"):
        return self.text() if self.draw.random() < 0.5 else self.some(lambda: {"type": kind, "text": self.text()}, 1)

    def value(self):
        return self.draw.choice([self.text(), 7, -2.5, 3e-9, 1e22, True, None, [1, self.text()], {"z": 1, "a": [{}]}])

    def call(self):
        """No two have the same arguments, which would take the spelling of the first."""
        self.calls += 1
        arguments = {self.text(): self.value(), "call": self.calls, **self.maybe(b=self.value(), a=self.value())}
        return f"{self.draw.randrange(1000):03}-{self.calls}", self.draw.choice(["t0", "t1", "gone"]), arguments

    def arguments(self, arguments):
        text = json.dumps(arguments, ensure_ascii=self.draw.random() < 0.5, indent=self.draw.choice([None, 1]))
        return text if self.draw.random() < 0.9 else self.draw.choice([text[:-2], "[1]", "words"])

    def shuffled(self, items):
        return self.draw.sample(items, len(items))

    def functions(self, **fields):
        count = self.draw.randint(0, 3)
        extras = (self.maybe(description=self.text()) | fields for _ in range(count))
        return [{"name": f"t{n}", "parameters": self.draw.choice(_SCHEMAS), **extra} for n, extra in enumerate(extras)]

    def chat(self):
        messages = [{"role": "user", "content": "In JSON."}]
        for role in self.some(
            lambda: self.draw.choice(["system", "user", "assistant", "latest_reminder", "calls"]), 0, 7
        ):
            thinking = self.maybe(reasoning_content=self.text())
            if role == "calls":
                made = self.some(self.call, 1)
                functions = [(i, {"name": name, "arguments": self.arguments(given)}) for i, name, given in made]
                listed = [{"id": i, "type": "function", "function": function} for i, function in functions]
                messages.append(
                    {"role": "assistant", "tool_calls": listed, **thinking, **self.maybe(content=self.text())}
                )
                messages += self.shuffled(
                    [{"role": "tool", "tool_call_id": i, "content": self.content()} for i, *_ in made]
                )
            else:
                content = self.text() if role == "latest_reminder" else self.content()
                messages.append({"role": role, "content": content, **(thinking if role == "assistant" else {})})
        messages[:0] = self.some(lambda: {"role": "system", "content": self.content()}, 0, 1)
        switch = {"type": self.draw.choice(["enabled", "disabled"])}
        body = {"messages": messages, **self.maybe(thinking=switch, reasoning_effort=self.draw.choice(_EFFORTS))}
        is_strict = self.draw.random() < 0.3
        body["tools"] = [{"type": "function", "function": each} for each in self.functions(strict=is_strict)]
        if not body["tools"] and not self.calls and messages[-1]["role"] == "assistant":
            messages[-1]["prefix"] = True
        elif not is_strict:
            output = {"type": "json_schema", "json_schema": {"name": "o", "schema": self.draw.choice(_SCHEMAS)}}
            body |= self.maybe(response_format=self.draw.choice([output, {"type": "json_object"}, {"type": "text"}]))
        return body

    def messages(self):
        def block():
            pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
            return pdf if self.draw.random() < 0.1 else {"type": "text", "text": self.text()}

        def result(call_id):
            blocks = self.some(block) + self.some(
                lambda: {"type": "tool_reference", "tool_name": "late"}, 0, bool(tools)
            )
            return {
                "type": "tool_result",
                "tool_use_id": call_id,
                **self.maybe(content=self.draw.choice([blocks, "So."])),
            }

        tools = [{"input_schema": each.pop("parameters"), **each} for each in self.functions()]
        tools += [{"name": "late", "input_schema": _SCHEMAS[1], "defer_loading": True}] if tools else []
        messages = []
        for role in self.some(lambda: self.draw.choice(["system", "user", "assistant"]), 0, 7):
            if role != "assistant":
                added = [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "late"}}]
                blocks = self.some(block, 1) + (added if role == "system" and tools and self.maybe(it=1) else [])
                messages.append({"role": role, "content": self.draw.choice([blocks, self.text()])})
                continue
            thinking = self.some(lambda: {"type": "thinking", "thinking": self.text(), "signature": "s"}, 0, 2)
            made = [
                {"type": "tool_use", "id": i, "name": name, "input": given} for i, name, given in self.some(self.call)
            ]
            said = self.some(lambda: {"type": "text", "text": self.text()}, not (thinking or made), 2)
            messages.append({"role": role, "content": thinking + said + made})
            if made:
                results = self.shuffled([result(call["id"]) for call in made])
                messages.append({"role": "user", "content": results + self.some(block, 0, 1)})
        messages.append({"role": "user", "content": self.content()})
        switch = {"type": self.draw.choice(["adaptive", "disabled"])}
        options = self.maybe(
            system=self.content(), thinking=switch, output_config={"effort": self.draw.choice(_EFFORTS)}
        )
        return {"messages": messages, "tools": tools, "max_tokens": 9, **options}

    def responses(self):
        def call_and_output():
            call_id, name, given = self.call()
            if self.draw.random() < 0.3:
                call = {"type": "custom_tool_call", "name": "apply_patch", "input": f"{self.text()}{self.calls}"}
            else:
                call = {
                    "type": "function_call",
                    "name": name,
                    "arguments": self.arguments(given),
                    **self.maybe(namespace="box"),
                }
            output = {"type": f"{call['type']}_output", "output": self.content("input_text")}
            return call | {"call_id": call_id}, output | {"call_id": call_id}

        items = [{"role": "user", "content": "In JSON."}]
        kinds = ["system", "developer", "user", "assistant", "reasoning", "calls", "search", "foreign", "file"]
        for kind in self.some(lambda: self.draw.choice(kinds), 0, 9):
            if kind == "calls":
                made, outputs = zip(*self.some(call_and_output, 1), strict=True)
                items += [*made, *self.shuffled(outputs)]
            elif kind == "search":
                call_id, _, given = self.call()
                found = [{"type": "function", "name": f"found{self.calls}", "parameters": self.draw.choice(_SCHEMAS)}]
                found = self.draw.choice(
                    [found, [{"type": "namespace", "name": "far", "description": "Far.", "tools": found}]]
                )
                items.append({"type": "tool_search_call", "call_id": call_id, "arguments": given})
                items.append({"type": "tool_search_output", "call_id": call_id, "tools": found})
            elif kind == "reasoning":
                parts = self.some(lambda: {"type": "reasoning_text", "text": self.text()})
                items.append({"type": kind, "summary": [], **self.maybe(content=parts, encrypted_content="opaque")})
            elif kind == "foreign":
                items.append({"type": self.draw.choice(["web_search_call", "compaction"]), "id": "x"})
            elif kind == "file":
                items.append({"role": "user", "content": [{"type": "input_file", "file_id": "x"}]})
            else:
                content = self.content("output_text" if kind == "assistant" else "input_text")
                items.append({"role": kind, "content": content, **self.maybe(type="message")})
        box = {
            "type": "namespace",
            "name": "box",
            "tools": self.functions(type="function"),
            **self.maybe(description="Box."),
        }
        others = [box, {"type": "custom", "name": "apply_patch"}, {"type": "web_search"}]
        search = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": _SCHEMAS[1]}
        searches = any(item.get("type") == "tool_search_call" for item in items)
        tools = self.functions(type="function") + self.shuffled(others)[: self.draw.randint(0, 3)] + [search] * searches
        output = self.draw.choice(
            [{"type": "json_object"}, {"type": "json_schema", "name": "o", "schema": _SCHEMAS[1]}]
        )
        options = self.maybe(
            instructions=self.text(), reasoning={"effort": self.draw.choice(_EFFORTS)}, text={"format": output}
        )
        return {"input": items, "tools": tools, **options}
