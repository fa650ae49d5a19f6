"""Turns text, chat messages or ids into a checked list of token ids."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from specfast.errors import PromptError, PromptTooLong, one_line
from specfast.settings import Request, is_integer
from specfast.text.messages import plain_messages
from specfast.text.quoting import Quoter
from specfast.text.tool_formats import tool_format

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_CHUNK = 1 << 18  # This many characters are tokenized in a fraction of a second.
_USER_TEXT = ("tools", "xml_tools", "documents")  # Like the messages, these may quote anything.


class ChatTokens(list[int]):
    """The tokens of a chat. It keeps the messages, for a drafter that has a chat template of its own.

    It keeps none if there are tools or documents, which another template would leave out.
    """

    def __init__(self, ids: Iterable[int], messages: Sequence[Any], continued: bool) -> None:
        super().__init__(ids)
        self.messages, self.continued = messages, continued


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


class PromptEncoder:
    def __init__(self, tokenizer: "Tokenizer | None", vocabulary: int, context: int) -> None:
        self._tokenizer, self._vocabulary, self._context = tokenizer, vocabulary, context
        self._quoter = None if tokenizer is None else Quoter(tokenizer)

    def encode(self, prompt: Any, template_kwargs: Mapping[str, Any], room: int) -> list[int]:
        """Returns the prompt's token ids, and checks that `room` more tokens fit in the context.

        With no room, nothing is to be generated, so a finished chat gets no generation prompt.
        """
        prompt = _as_list(prompt)
        if not isinstance(prompt, str) and not _is_list(prompt):
            raise PromptError(f"a prompt is text, token ids or chat messages, not {type(prompt).__name__}")
        if isinstance(prompt, str) and prompt:
            ids = self.tokenize(prompt, special_tokens=True)
        elif len(prompt) > 0 and isinstance(prompt[0], Mapping):
            ids = self._encode_chat(prompt, template_kwargs, generating=room > 0)
        else:
            ids = prompt
        if len(ids) == 0:
            raise PromptError("the prompt is empty: give at least one token")
        if len(ids) + room > self._context:
            raise self._too_long(
                str(len(ids)), " and the answer needs one" if len(ids) == self._context else ""
            )
        for index, token in enumerate(ids):
            if not is_integer(token) or not 0 <= token < self._vocabulary:
                raise PromptError(
                    f"token {index} of the prompt is {reprlib.repr(token)},"
                    f" but ids are whole numbers from 0 to {self._vocabulary - 1}"
                )
        return ids if isinstance(ids, ChatTokens) and ids is not prompt else [int(token) for token in ids]

    def template(self, template_kwargs: Mapping[str, Any], tools: bool) -> str:
        """Returns the chat template that transformers will take, or an empty text if there is none."""
        found = template_kwargs.get("chat_template") or getattr(self._tokenizer, "chat_template", None)
        if isinstance(found, Mapping):
            found = (tools and found.get("tool_use")) or found.get("default")
        return str(found or "")

    def set_template(self, template: str) -> None:
        """Replaces the model's chat template, and checks that the new one shows a user's message."""
        self._text_tokenizer().chat_template = template
        if "Hello" not in self._render({"conversation": [{"role": "user", "content": "Hello"}]}):
            raise PromptError(
                "the chat template leaves the messages out: give a file with only its Jinja text"
            )

    def _too_long(self, tokens: str, remark: str = "") -> PromptTooLong:
        return PromptTooLong(
            f"the prompt has {tokens} tokens{remark}, but the context holds {self._context}: shorten it"
        )

    def _text_tokenizer(self) -> "Tokenizer":
        if self._tokenizer is None:
            raise PromptError("this model has no tokenizer: give the prompt as token ids")
        return self._tokenizer

    def _encode_chat(
        self, given: Sequence[Any], template_kwargs: Mapping[str, Any], generating: bool
    ) -> list[int]:
        self._text_tokenizer()
        if not (template := self.template(template_kwargs, "tools" in template_kwargs)):
            raise PromptError("this model has no chat template: give the prompt as text")
        messages = plain_messages(given, template)
        if tools := tool_format(template):
            messages = [tools.for_template(message, template) for message in messages]
        finished = not generating and messages[-1]["role"] == "assistant"
        opens_turn = not finished and not template_kwargs.get("continue_final_message")
        options = {"add_generation_prompt": opens_turn, **template_kwargs, "conversation": messages}
        ids = self.tokenize(self._render(options), special_tokens=False)
        assert self._quoter
        texts = {key: options[key] for key in ("conversation", *_USER_TEXT) if key in options}
        if quoted := self._quoter.quote(texts, ids):
            ids = self._quoter.encode(self._render(options | quoted))
        return ChatTokens(
            ids, messages if len(texts) == 1 else [], bool(template_kwargs.get("continue_final_message"))
        )

    def _render(self, options: Mapping[str, Any]) -> str:
        try:
            return str(self._text_tokenizer().apply_chat_template(tokenize=False, **options))
        except Exception as error:  # A template can raise anything.
            raise PromptError(f"the chat template refused these messages: {one_line(error)}") from error

    def tokenize(self, text: str, special_tokens: bool) -> list[int]:
        tokenizer = self._text_tokenizer()
        self._refuse_huge(text)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"the prompt is not valid Unicode at character {error.start}") from error
        ids: list[int] = tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)
        if special_tokens and ids[:2] == [tokenizer.bos_token_id] * 2:
            bare = tokenizer.encode(text, add_special_tokens=False, verbose=False)
            if ids[1 : len(bare) + 1] == bare:  # The text already had a start token.
                return ids[1:]
        return ids

    def _refuse_huge(self, text: str) -> None:
        """Refuses a text whose start alone is far too long, without tokenizing the rest."""
        tokens = 0
        for end in range(_CHUNK, len(text) - _CHUNK, _CHUNK):
            chunk = text[end - _CHUNK : end].encode(errors="replace").decode()
            tokens += len(self._text_tokenizer().encode(chunk, add_special_tokens=False, verbose=False))
            if tokens > 2 * self._context:
                raise self._too_long(f"about {tokens * len(text) // end}")
