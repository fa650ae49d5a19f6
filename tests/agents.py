"""A tiny model that has the tokens and a template for reasoning and for tools, and some tools."""

from tests import tiny

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL_MARKERS = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]


def template(signs="<tool_call> arguments"):
    """The signs are those by which a format is recognised."""
    return (
        "<s>{% if tools %}[tools]{{ tools | map(attribute='function.name') | join(',') }}{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls or [] %}"
        "({{ call.id }} {{ call.function.name }} {{ call.function['argu' + 'ments'] | tojson }}){% endfor %}"
        "{{ m.tool_call_id }}{% endfor %}{% if add_generation_prompt %}[assistant]"
        "{% if thinks %}<think>\n{% elif thinks is not none %}<think></think>{% endif %}{% endif %}"
        f"{{# {signs} #}}"
    )


def _tokenizer():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(MARKERS)
    tokenizer.add_tokens(SPECIAL_MARKERS, special_tokens=True)
    tokenizer.chat_template = template()
    return tokenizer


def save_model(folder):
    return tiny.save_model(folder, tokenizer=_tokenizer, max_position_embeddings=2000)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    tool("weather", city={"type": "string", "enum": ["Oslo", "Zürich", "12"]}, metric={"type": "boolean"}),
    tool("roll", sides={"type": "integer", "minimum": 2, "maximum": 20}),
]
CHAT = [{"role": "user", "content": "go"}]


def is_valid(name, arguments):
    if name == "roll":
        return [*arguments] == ["sides"] and arguments["sides"] in range(2, 21)
    return (
        (name, [*arguments]) == ("weather", ["city", "metric"])
        and arguments["city"] in ("Oslo", "Zürich", "12")
        and isinstance(arguments["metric"], bool)
    )
