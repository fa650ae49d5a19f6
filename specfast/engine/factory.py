"""Checks settings against the model, and makes the engine's requests from them and from prompts."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from specfast.drafters.acceptance_head import AcceptanceHead, check_head
from specfast.drafters.base import Speculator
from specfast.engine.request import EngineRequest, ScoreRequest
from specfast.errors import SettingError
from specfast.models.config import ModelConfig
from specfast.runtime.request_state import CacheScope
from specfast.settings import Settings, Speculate
from specfast.text.answers import AnswerFormat, Thinking
from specfast.text.constraint import Constraint
from specfast.text.detokenizer import Detokenizer, Vocabulary
from specfast.text.functions import functions_of
from specfast.text.grammar_spec import GrammarSpec, needs_grammar
from specfast.text.grammars import Grammars
from specfast.text.prompts import ChatTokens, PromptEncoder
from specfast.text.reasoning_budget import ReasoningBudget, closing_text
from specfast.text.tokenizer import Tokenizer
from specfast.text.tool_formats import END_SPELLINGS, has_unknown_format
from specfast.text.tool_formats.base import ToolFormat

_REJECTION_CHAIN = 4  # Under rejection sampling, "auto" drafts chains of this length.
_TAIL = 8  # A reasoning tag and the white space behind it take at most this many tokens.


class RequestFactory:
    def __init__(self, tokenizer: Tokenizer | None, config: ModelConfig, context: int, drafter: str) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self._context = context
        self._drafter = drafter
        self.encoder = PromptEncoder(tokenizer, config.vocabulary, context)
        self.vocabulary = Vocabulary(tokenizer)
        self._end_tokens = config.end_tokens
        if tokenizer is not None:
            ends = tokenizer.eos_token_id, *map(tokenizer.added_tokens.get, END_SPELLINGS)
            self._end_tokens |= {token for token in ends if token is not None}
        self._grammars = Grammars(tokenizer, config.vocabulary, self._end_tokens)

    def check_settings(self, given: Mapping[str, Any], speculator: Speculator | None) -> Settings:
        """Returns a request's settings, checked against this model and its drafter."""
        settings = Settings.of(given)
        settings.logit_bias = dict.fromkeys(self.config.suppressed_tokens, -math.inf) | settings.logit_bias
        settings.check_token_ids(self.config.vocabulary)
        if settings.stop and self.tokenizer is None:
            raise SettingError("this model has no tokenizer to find stop strings with: use stop_token_ids")
        settings.speculate = self._resolve(settings.speculate, settings.acceptance, speculator)
        return settings

    def _resolve(self, speculate: Speculate, acceptance: str, speculator: Speculator | None) -> Speculate:
        """Checks that the drafter can draft in this way, and returns a length where a name stands for one."""
        if not self._drafter:
            if speculate not in (0, "auto"):
                raise SettingError(f"speculate={speculate!r} needs a drafter, but draft is None")
            return 0
        block = speculator.block_size if speculator else 0
        if speculate == "block" and not block:
            raise SettingError("speculate='block' needs a block drafter: set draft to one, or give a length")
        if isinstance(speculate, AcceptanceHead):
            check_head(speculate, speculator.draft_model if speculator else None)
        # Under the rejection rule, a draft's length must not depend on its tokens.
        if speculate == "block" or (speculate == "auto" and acceptance == "rejection"):
            return block or _REJECTION_CHAIN
        return speculate

    def _template(self, settings: Settings) -> str:
        return self.encoder.template(settings.chat_template_kwargs, bool(settings.tools))

    def _format(self, settings: Settings) -> ToolFormat:
        template = self._template(settings)
        format = self.encoder.format(template)
        if settings.tools and has_unknown_format(template, format):
            raise SettingError(
                "this model's chat template has tools, but in none of the known formats (Hermes and Qwen,"
                " Qwen3.5, Llama 3, Mistral, Granite, Gemma 4, Harmony): take another model or template"
            )
        return format

    def encode(self, prompt: Any, settings: Settings, room: int = 1) -> list[int]:
        self._format(settings)  # It refuses tools whose calls could not be read.
        return self.encoder.encode(prompt, settings.chat_template_kwargs, room, settings.tools)

    def _thinking(self, prompt: list[int], settings: Settings, format: ToolFormat) -> Thinking:
        if self.tokenizer is None:
            return Thinking.NEVER
        tags = format.reasoning
        are_tokens = all(format.pieces(tag)[0] in self.tokenizer.added_tokens for tag in tags)
        in_template = tags.start in self._template(settings)
        tail = self._spelling(prompt[-_TAIL:]).rstrip()
        if tail.endswith(tags.start.encode()) and (are_tokens or in_template):
            return Thinking.OPEN
        is_new_turn = isinstance(prompt, ChatTokens) and not prompt.continued
        if not is_new_turn or not in_template or tail.endswith(tags.end.encode()):
            return Thinking.NEVER
        # Tags that are plain text, as Granite's are, count only if the prompt asks for them.
        return (
            Thinking.MAYBE if are_tokens or tags.start.encode() in self._spelling(prompt) else Thinking.NEVER
        )

    def _spelling(self, tokens: list[int]) -> bytes:
        return b"".join(map(self.vocabulary.bytes_of, tokens))

    def make_scoring(self, prompt: list[int], alternatives: int, scope: CacheScope) -> ScoreRequest:
        settings = Settings(logprobs=alternatives, speculate=0)
        text = Detokenizer(self.vocabulary, [], skip_special=False)
        request = ScoreRequest(prompt, settings, text, frozenset(), self._context, "", AnswerFormat())
        request.scope = scope
        return request

    def make(self, prompt: list[int], settings: Settings, scope: CacheScope | None = None) -> EngineRequest:
        """Without a `scope`, the request has that of its `cache_salt`."""
        format = self._format(settings)
        thinking = self._thinking(prompt, settings, format)
        has_channels = format.headers and isinstance(prompt, ChatTokens)
        kept = format.markers if settings.tools or has_channels else ()
        if thinking != Thinking.NEVER:
            kept += format.reasoning_pieces
        text = Detokenizer(self.vocabulary, prompt, settings.skip_special_tokens, kept)
        answer = AnswerFormat(thinking, format, functions_of(settings.tools), settings.parallel_tool_calls)
        request = EngineRequest(
            prompt, settings, text, self._end_tokens, self._context, self._drafter, answer
        )
        request.scope = scope or request.scope
        self._constrain(request, answer)
        if settings.prediction and self.tokenizer is not None:
            # No answer is longer than its limit, and few tokens are longer than 16 characters.
            wanted = settings.prediction[: 16 * request.max_new_tokens].encode(errors="replace").decode()
            ids = self.tokenizer.encode(wanted, add_special_tokens=False)
            request.prediction = [token for token in ids if token < self.config.vocabulary]
        return request

    def _constrain(self, request: EngineRequest, answer: AnswerFormat) -> None:
        settings = request.settings
        matcher = None
        if needs_grammar(settings):
            spec = GrammarSpec.of(settings, answer)
            request.check_result = partial(self._grammars.check_answer, spec, settings.stop)
            if answer.format.has_grammar or not spec.only_strict_calls:
                matcher = self._grammars.matcher(spec, request.scope.pages)
                request.end_tokens |= self._end_tokens  # Nothing else can follow a complete grammar.
        budget = self._reasoning_budget(request, answer)
        if matcher or budget or settings.min_new_tokens:
            least = settings.min_new_tokens
            request.constraint = Constraint(
                request.tokens, matcher, least, request.end_tokens, self.config.vocabulary, budget
            )

    def _reasoning_budget(self, request: EngineRequest, answer: AnswerFormat) -> ReasoningBudget | None:
        tokens = request.settings.reasoning_budget
        if tokens is None or answer.thinking == Thinking.NEVER or self.tokenizer is None:
            return None
        tags = answer.format.reasoning
        closing = self.tokenizer.encode(closing_text(tokens, tags), add_special_tokens=False)
        is_open = answer.thinking == Thinking.OPEN
        return ReasoningBudget(request.tokens, tokens, self.vocabulary, tags, closing, is_open)
