"""Makes the engine's requests from prompts and checked settings."""

from functools import partial
from typing import Any

from specfast.engine.request import Request, ScoreRequest
from specfast.errors import SettingError
from specfast.models.config import ModelConfig
from specfast.runtime.request_state import CacheScope
from specfast.settings import Settings
from specfast.text.answers import END_THINK, THINK, AnswerFormat, Thinking
from specfast.text.constraint import Constraint
from specfast.text.detokenizer import Detokenizer, Vocabulary
from specfast.text.grammar_spec import GrammarSpec
from specfast.text.grammars import Grammars, needs_grammar
from specfast.text.prompts import ChatTokens, PromptEncoder
from specfast.text.tokenizer import Tokenizer
from specfast.text.tool_formats import ToolFormat, functions_of, tool_format

_TAIL = 4  # A template puts at most this many tokens of white space behind a reasoning tag.


class RequestFactory:
    def __init__(self, tokenizer: Tokenizer | None, config: ModelConfig, context: int, drafter: str) -> None:
        self._tokenizer, self._size = tokenizer, config.vocabulary
        self._context, self._drafter = context, drafter
        self.encoder = PromptEncoder(tokenizer, config.vocabulary, context)
        self.vocabulary = Vocabulary(tokenizer)
        own_end = None if tokenizer is None else tokenizer.eos_token_id
        self._end_tokens = config.end_tokens | (set() if own_end is None else {own_end})
        self._grammars = Grammars(tokenizer, config.vocabulary, self._end_tokens)
        self._thinks = tokenizer is not None and {THINK, END_THINK} <= tokenizer.added_tokens.keys()

    def _template(self, settings: Settings) -> str:
        return self.encoder.template(settings.chat_template_kwargs, bool(settings.tools))

    def _tools(self, settings: Settings) -> ToolFormat | None:
        found = tool_format(self._template(settings)) if settings.tools else None
        if settings.tools and found is None:
            raise SettingError(
                "this model's chat template has none of the known formats for tools (Hermes and Qwen,"
                " Qwen3.5, Llama 3, Mistral): take a model that was trained to call them"
            )
        return found

    def encode(self, prompt: Any, settings: Settings, room: int = 1) -> list[int]:
        variables = settings.chat_template_kwargs
        if self._tools(settings):  # SmolLM3's first template knew them only by its own name.
            names = ["tools", *["xml_tools"] * ("xml_tools" in self._template(settings))]
            variables = variables | {name: list(settings.tools) for name in names}
        return self.encoder.encode(prompt, variables, room)

    def _thinking(self, prompt: list[int], settings: Settings) -> Thinking:
        if not self._thinks:
            return Thinking.NEVER
        tail = b"".join(map(self.vocabulary.bytes_of, prompt[-_TAIL - 1 :])).rstrip()
        if tail.endswith(THINK.encode()):
            return Thinking.OPEN
        fresh_turn = (
            isinstance(prompt, ChatTokens) and not prompt.continued and not tail.endswith(END_THINK.encode())
        )
        return Thinking.MAYBE if fresh_turn and THINK in self._template(settings) else Thinking.NEVER

    def make_scoring(self, prompt: list[int], alternatives: int, scope: CacheScope) -> ScoreRequest:
        settings = Settings(logprobs=alternatives, speculate=0)
        text = Detokenizer(self.vocabulary, [], skip_special=False)
        request = ScoreRequest(prompt, settings, text, frozenset(), self._context, "", AnswerFormat())
        request.scope = scope
        return request

    def make(self, prompt: list[int], settings: Settings, scope: CacheScope | None = None) -> Request:
        """Without a `scope`, the request has that of its `cache_salt`."""
        tools, thinking = self._tools(settings), self._thinking(prompt, settings)
        kept = (
            *(tools.markers if tools else ()),
            *((THINK, END_THINK) if tools or needs_grammar(settings) else ()),
        )
        text = Detokenizer(self.vocabulary, prompt, settings.skip_special_tokens, kept)
        if thinking != Thinking.NEVER and END_THINK in text.skipped.values():
            thinking = Thinking.NEVER  # The text will not show where the reasoning ends.
        answer = AnswerFormat(thinking, tools, functions_of(settings.tools))
        request = Request(prompt, settings, text, self._end_tokens, self._context, self._drafter, answer)
        request.scope = scope or request.scope
        matcher = None
        if needs_grammar(settings):
            spec = GrammarSpec.of(settings, answer)
            matcher = self._grammars.matcher(spec, request.scope.pages)
            request.check_result = partial(self._grammars.check_answer, spec, settings.stop)
            request.end_tokens |= self._end_tokens  # Nothing else can follow a complete grammar.
        if matcher or settings.min_new_tokens:
            request.constraint = Constraint(
                request.tokens, matcher, settings.min_new_tokens, request.end_tokens, self._size
            )
        if settings.prediction and self._tokenizer is not None:
            # No answer is longer than its limit, and few tokens are longer than 16 characters.
            wanted = settings.prediction[: 16 * request.max_new_tokens].encode(errors="replace").decode()
            ids = self._tokenizer.encode(wanted, add_special_tokens=False)
            request.prediction = [token for token in ids if token < self._size]
        return request
