"""Answers /tokenize and /detokenize, in vLLM's shapes, and Anthropic's count of tokens."""

from functools import cached_property
from typing import Any

from specfast.engine.factory import RequestFactory
from specfast.server.bodies import ChatPrompt, DetokenizeBody, TokenizeBody
from specfast.server.errors import ApiError
from specfast.server.service import Service
from specfast.text.detokenizer import Detokenizer

_MOST_DETOKENIZED = 1 << 18  # A token's text can be a hundred times as long as its id.


class Tokenization:
    def __init__(self, service: Service, most: int) -> None:
        """A text may have up to `most` tokens, so that a client can see by how much it is too long."""
        self._service = service
        self._engine = service.engine
        self._most = most

    def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        tokens: list[int] = []
        if (body.prompt is None) != bool(body.messages):
            raise ApiError(400, "give either a prompt or messages", "prompt")
        if body.messages:
            tokens = self._chat_tokens(body)
        elif body.prompt:
            tokens = self._factory.encoder.tokenize(body.prompt, body.add_special_tokens)
        return {"count": len(tokens), "max_model_len": self._engine.max_context, "tokens": tokens}

    def count(self, body: ChatPrompt) -> dict[str, Any]:
        return {"input_tokens": len(self._chat_tokens(body))}

    def _chat_tokens(self, body: ChatPrompt) -> list[int]:
        return self._factory.encode(body.conversation(), self._service.settings(body.template_settings()))

    @cached_property
    def _factory(self) -> RequestFactory:
        return RequestFactory(self._engine.text_tokenizer, self._engine.config, self._most, "")

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        if len(body.tokens) > (most := max(self._engine.max_context, _MOST_DETOKENIZED)):
            raise ApiError(400, f"at most {most} tokens are detokenized at once", "tokens")
        if max(body.tokens, default=0) >= (size := self._engine.config.vocabulary):
            raise ApiError(400, f"token ids are whole numbers from 0 to {size - 1}", "tokens")
        text = Detokenizer(self._engine.vocabulary, [], skip_special=False)
        return {"prompt": "".join(map(text.add, body.tokens)) + text.flush()}
