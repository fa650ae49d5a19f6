"""A tiny model that has the tokens and a template for reasoning and for tools, and some tools."""

from contextlib import contextmanager
from unittest.mock import patch

from specfast.engine.factory import RequestFactory
from specfast.text.constraint import Constraint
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


@contextmanager
def scripted(engine, text):
    """Makes each request write this text as far as its constraint allows, and then end if it may.

    Where the constraint forbids a token, the model takes one of its own in its place.
    """
    wanted = [*engine.text_tokenizer.encode(text, add_special_tokens=False), tiny.EOS]
    constrain = RequestFactory._constrain

    class Script:
        active = True

        def __init__(self, request):
            self._request = request
            self._own = request.constraint or Constraint(
                request.tokens, None, 0, (), engine.config.vocabulary
            )

        def __getattr__(self, name):
            return getattr(self._own, name)

        def mask(self, path=()):
            data = self._own.mask(path)
            allowed = int.from_bytes(data, "little")
            position = len(self._request.tokens) - len(self._request.prompt) + len(path)
            bit = 1 << wanted[min(position, len(wanted) - 1)]
            return (allowed & bit or allowed).to_bytes(len(data), "little")

    def with_script(factory, request, answer):
        constrain(factory, request, answer)
        request.constraint = Script(request)

    with patch.object(RequestFactory, "_constrain", with_script):
        yield


def tool(name, /, **properties):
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
