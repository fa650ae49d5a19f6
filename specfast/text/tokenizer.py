"""A model's tokenizer: a pipeline of the library `tokenizers`, its named tokens and its chat templates."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import tokenizers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ChatTemplates = str | dict[str, str] | None  # Several have names, such as "default" and "tool_use".


class Tokenizer:
    """Importing transformers takes longer than loading a small model, so nothing here needs it."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str],
        chat_template: ChatTemplates = None,
        transformers_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`named_tokens` maps a role, such as "eos_token", to a spelling. Those tokens are special."""
        self.backend = backend
        self.named_tokens = dict(named_tokens)
        self.response_template: Any = None  # It describes the model's answers, in transformers' terms.
        self._chat_template = chat_template
        self._transformers_options = transformers_options or {}
        backend.no_truncation()
        backend.no_padding()
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens([spelling for spelling in named_tokens.values() if spelling not in known])

        added = backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: index for index, token in added.items()}
        self.special_tokens: dict[int, str] = {
            index: token.content
            for index, token in added.items()
            if token.special or token.content in self.named_tokens.values()
        }
        self.token_to_id: Callable[[str], int | None] = backend.token_to_id
        self.id_to_token: Callable[[int], str | None] = backend.id_to_token
        self.bos_token_id = self.added_tokens.get(named_tokens.get("bos_token", ""))
        self.eos_token_id = self.added_tokens.get(named_tokens.get("eos_token", ""))

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size(with_added_tokens=True))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, this releases the GIL and tracks no offsets.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def surround(self, bos: bool, eos: bool) -> None:
        """Sets whether `encode` puts the start token before a text, and the end token behind it."""
        before = {"bos": self.bos_token_id} if bos and self.bos_token_id is not None else {}
        behind = {"eos": self.eos_token_id} if eos and self.eos_token_id is not None else {}
        self.backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*before, "$A", *behind], special_tokens=[*before.items(), *behind.items()]
        )

    def has_same_tokens(self, other: "Tokenizer") -> bool:
        """Compares two vocabularies, without the added tokens, which Llama 3's releases name differently."""
        added = {*self.added_tokens.values(), *other.added_tokens.values()}

        def ordinary(tokenizer: Tokenizer) -> dict[str, int]:
            vocabulary = tokenizer.backend.get_vocab()
            return {spelling: token for spelling, token in vocabulary.items() if token not in added}

        return ordinary(self) == ordinary(other)

    @property
    def chat_template(self) -> ChatTemplates:
        """Programs set `engine.tokenizer.chat_template`, so that object has the last word once it exists."""
        if "for_transformers" in vars(self):
            return cast(ChatTemplates, self.for_transformers.chat_template)
        return self._chat_template

    @chat_template.setter
    def chat_template(self, template: ChatTemplates) -> None:
        self._chat_template = template
        if "for_transformers" in vars(self):
            self.for_transformers.chat_template = template

    @cached_property
    def for_transformers(self) -> "PreTrainedTokenizerBase":
        """The same tokenizer as an object of transformers, which is what users get."""
        from transformers import PreTrainedTokenizerFast

        extra = [
            spelling
            for spelling in self.special_tokens.values()
            if spelling not in self.named_tokens.values()
        ]
        return PreTrainedTokenizerFast(
            tokenizer_object=self.backend,
            chat_template=self._chat_template,
            extra_special_tokens=extra,
            **self.named_tokens,
            **self._transformers_options,
        )
