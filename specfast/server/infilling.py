"""Makes the prompt for which a model writes the text between a prefix and a suffix."""

from typing import NamedTuple

from specfast.server.errors import ApiError
from specfast.text.prompts import PromptEncoder
from specfast.text.tokenizer import Tokenizer

# Each of these has the tokens before the prefix, before the suffix and before the answer.
_SPELLINGS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
]
# A model ends the missing text with one of these, which need not be its end token in a chat.
_ENDS = "<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|repo_name|>"


class Infilling(NamedTuple):
    before_prefix: str
    before_suffix: str
    before_answer: str
    end_tokens: tuple[int, ...]

    @classmethod
    def of(cls, tokenizer: Tokenizer | None) -> "Infilling":
        added = tokenizer.added_tokens if tokenizer else {}
        for spellings in _SPELLINGS:
            if all(spelling in added for spelling in spellings):
                return cls(*spellings, tuple(added[end] for end in (*spellings, *_ENDS) if end in added))
        message = "suffix is not supported by this model: its tokenizer has no tokens for infilling"
        raise ApiError(400, message, "suffix", "unsupported_parameter")

    def prompt(self, encoder: PromptEncoder, prefix: object, suffix: str) -> list[int]:
        """A file may spell a special token, which stays text."""
        if not isinstance(prefix, str):
            raise ApiError(400, "with a suffix, the prompt must be text", "prompt")
        template = (
            self.before_prefix + "{{ prefix }}" + self.before_suffix + "{{ suffix }}" + self.before_answer
        )
        return encoder.fill_in(template, prefix=prefix, suffix=suffix)
