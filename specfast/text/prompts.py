"""Turns text, chat messages or ids into a checked list of token ids."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, cast

from specfast.errors import PromptError, PromptTooLong, one_line
from specfast.settings import Request, is_integer
from specfast.text.chat_template import render
from specfast.text.history import fit_to_template
from specfast.text.messages import RESULT_ROLES, Message, plain_messages
from specfast.text.quoting import MarkedTemplate
from specfast.text.tokenizer import Tokenizer
from specfast.text.tool_formats import tool_format
from specfast.text.tool_formats.base import ToolFormat
from specfast.text.tool_formats.described import as_described

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

_CHUNK = 1 << 18  # This many characters are tokenized in a fraction of a second.
_BESIDE_MESSAGES = {"tools", "xml_tools", "documents"}


class ChatTokens(list[int]):
    """The tokens of a chat. It keeps the messages, for a drafter that has a chat template of its own.

    It keeps none if there are tools or documents, which another template would leave out.
    """

    def __init__(
        self, ids: Iterable[int], messages: Sequence[Any], continued: bool, in_tool_loop: bool
    ) -> None:
        super().__init__(ids)
        self.messages = messages
        self.continued = continued
        self.in_tool_loop = in_tool_loop  # Whether the last message is a tool's result.


def _as_list(prompt: Any) -> Any:
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def is_batch(prompt: Any) -> bool:
    prompt = _as_list(prompt)
    return (
        _is_list(prompt)
        and len(prompt) > 0
        and (isinstance(prompt[0], str | Request) or _is_list(_as_list(prompt[0])))
    )


def _for_template(
    messages: list[Message], tools: Tools, template: str, format: ToolFormat, marked: MarkedTemplate
) -> list[Message]:
    """The model wrote the tags of its reasoning and its calls as tokens, and gets them back as such."""
    trust = partial(marked.trust, spellings=(*format.reasoning_pieces, *format.markers))
    chat = []
    for message in messages:
        if message["role"] == "assistant" and isinstance(message["content"], str):
            message = {**message, "content": trust(message["content"])}
        chat.append(message)
    return format.for_template(chat, tools, template, trust)


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer | None, vocabulary: int, context: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._context = context
        self._marked = lru_cache(maxsize=4)(partial(MarkedTemplate, cast(Tokenizer, tokenizer)))

    def encode(
        self, prompt: Any, template_kwargs: Mapping[str, Any], room: int, tools: Tools = ()
    ) -> list[int]:
        """Returns the prompt's token ids, and checks that `room` more tokens fit in the context.

        With no room, nothing is to be generated, so a finished chat gets no generation prompt.
        """
        prompt = _as_list(prompt)
        if not isinstance(prompt, str) and not _is_list(prompt):
            raise PromptError(f"a prompt is text, token ids or chat messages, not {type(prompt).__name__}")
        if isinstance(prompt, str) and prompt:
            ids = self.tokenize(prompt, special_tokens=True)
        elif len(prompt) > 0 and isinstance(prompt[0], Mapping):
            ids = self._encode_chat(prompt, template_kwargs, tools, generating=room > 0)
        else:
            ids = prompt
        if len(ids) == 0:
            raise PromptError("the prompt is empty: give at least one token")
        if len(ids) + room > self._context:
            remark = " and the answer needs one" if len(ids) == self._context else ""
            raise self._too_long(len(ids), f"{len(ids)} tokens{remark}")
        for index, token in enumerate(ids):
            if not is_integer(token) or not 0 <= token < self._vocabulary:
                raise PromptError(
                    f"token {index} of the prompt is {reprlib.repr(token)},"
                    f" but ids are whole numbers from 0 to {self._vocabulary - 1}"
                )
        return ids if isinstance(ids, ChatTokens) and ids is not prompt else [int(token) for token in ids]

    def template(self, template_kwargs: Mapping[str, Any], tools: bool) -> str:
        """Returns the chat template for a request, or an empty text if there is none."""
        given = template_kwargs.get("chat_template")
        default = None if self._tokenizer is None else self._tokenizer.chat_template
        if isinstance(default, Mapping):  # Then `given` may be the name of one.
            given = default.get(str(given), given)
            default = (tools and default.get("tool_use")) or default.get("default")
        return str(given or default or "")

    def format(self, template: str) -> ToolFormat:
        """Returns the way in which the model marks its reasoning and its calls under this chat template."""
        format = tool_format(template)
        if self._tokenizer is None or not self._tokenizer.response_template:
            return format
        return as_described(format, self._tokenizer.response_template, self._tokenizer.added_tokens)

    def set_template(self, template: str) -> None:
        """Replaces the model's chat template, and checks that the new one shows a user's message."""
        self._text_tokenizer().chat_template = template
        chat = [{"role": "user", "content": "Hello"}]
        if "Hello" not in self._render(self._marked(template), chat, {}):
            raise PromptError(
                "the chat template leaves the messages out: give a file with only its Jinja text"
            )

    def _too_long(self, tokens: int, length: str) -> PromptTooLong:
        error = PromptTooLong(f"the prompt has {length}, but the context holds {self._context}: shorten it")
        error.tokens = tokens
        error.context = self._context
        return error

    def _text_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise PromptError("this model has no tokenizer: give the prompt as token ids")
        return self._tokenizer

    def _encode_chat(
        self, given: Sequence[Any], template_kwargs: Mapping[str, Any], tools: Tools, generating: bool
    ) -> list[int]:
        self._text_tokenizer()
        if not (template := self.template(template_kwargs, bool(tools) or "tools" in template_kwargs)):
            raise PromptError("this model has no chat template: give the prompt as text")
        marked = self._marked(template)
        messages = plain_messages(given, template)
        finished = not generating and messages[-1]["role"] == "assistant"
        continued = bool(template_kwargs.get("continue_final_message"))
        variables = {"add_generation_prompt": not finished and not continued, **template_kwargs}
        format = self.format(template)
        variables |= format.thinking_variables(variables)
        if tools:
            variables |= format.tool_variables(tools, marked.disguise)
        chat = _for_template(messages, tools, template, format, marked)
        render_chat = partial(self._render, marked, variables=variables)
        rendered = render_chat(fit_to_template(chat, render_chat))
        in_tool_loop = messages[-1]["role"] in RESULT_ROLES
        has_reasoning_tag = rendered.rstrip().endswith(format.reasoning)
        if in_tool_loop and variables["add_generation_prompt"] and not has_reasoning_tag:
            rendered += marked.trust(format.reasoning_behind_result, format.reasoning)
        ids = self._tokenize_marked(marked, rendered)
        kept = [] if tools or template_kwargs.keys() & _BESIDE_MESSAGES else messages
        return ChatTokens(ids, kept, continued, in_tool_loop)

    def fill_in(self, template: str, **texts: str) -> list[int]:
        """Returns the ids of a prompt in which only the template writes control tokens, and no text does."""
        tokenizer = self._text_tokenizer()
        start = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
        marked = self._marked(template)
        return start + self._tokenize_marked(marked, self._render(marked, [], texts))

    def _tokenize_marked(self, marked: MarkedTemplate, rendered: str) -> list[int]:
        return marked.correct(rendered, self.tokenize(marked.unmarked(rendered), special_tokens=False))

    def _render(self, marked: MarkedTemplate, messages: list[Message], variables: Mapping[str, Any]) -> str:
        try:
            return render(marked.source, messages, {**marked.variables, **variables})
        except Exception as error:  # A template can raise anything.
            cause = one_line(ValueError(marked.unmarked(str(error)) or type(error).__name__))
            raise PromptError(f"the chat template refused these messages: {cause}") from None

    def tokenize(self, text: str, special_tokens: bool) -> list[int]:
        tokenizer = self._text_tokenizer()
        self._refuse_huge(text)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"the prompt is not valid Unicode at character {error.start}") from error
        ids = tokenizer.encode(text, add_special_tokens=special_tokens)
        if special_tokens and ids[:2] == [tokenizer.bos_token_id] * 2:
            bare = tokenizer.encode(text, add_special_tokens=False)
            if ids[1 : len(bare) + 1] == bare:  # The text already had a start token.
                return ids[1:]
        return ids

    def _refuse_huge(self, text: str) -> None:
        """Refuses a text whose start alone is far too long, without tokenizing the rest."""
        tokens = 0
        for end in range(_CHUNK, len(text) - _CHUNK, _CHUNK):
            chunk = text[end - _CHUNK : end].encode(errors="replace").decode()
            tokens += len(self._text_tokenizer().encode(chunk, add_special_tokens=False))
            if tokens > 2 * self._context:
                estimate = tokens * len(text) // end
                raise self._too_long(estimate, f"about {estimate} tokens")
