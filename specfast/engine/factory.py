"""Checks settings against the model, and makes the engine's requests from them and from prompts."""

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
from specfast.text.answers import END_THINK, THINK, AnswerFormat, Thinking
from specfast.text.constraint import Constraint
from specfast.text.detokenizer import Detokenizer, Vocabulary
from specfast.text.grammar_spec import GrammarSpec
from specfast.text.grammars import Grammars, needs_grammar
from specfast.text.prompts import ChatTokens, PromptEncoder
from specfast.text.tokenizer import Tokenizer
from specfast.text.tool_formats import ToolFormat, functions_of, tool_format

_REJECTION_CHAIN = 4  # Under rejection sampling, "auto" drafts chains of this length.
_TAIL = 4  # A template puts at most this many tokens of white space behind a reasoning tag.


class RequestFactory:
    def __init__(self, tokenizer: Tokenizer | None, config: ModelConfig, context: int, drafter: str) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self._context = context
        self._drafter = drafter
        self.encoder = PromptEncoder(tokenizer, config.vocabulary, context)
        self.vocabulary = Vocabulary(tokenizer)
        eos = None if tokenizer is None else tokenizer.eos_token_id
        self._end_tokens = config.end_tokens | (set() if eos is None else {eos})
        self._grammars = Grammars(tokenizer, config.vocabulary, self._end_tokens)
        self._thinks = tokenizer is not None and {THINK, END_THINK} <= tokenizer.added_tokens.keys()

    def check_settings(self, given: Mapping[str, Any], speculator: Speculator | None) -> Settings:
        """Returns a request's settings, checked against this model and its drafter."""
        settings = Settings.of(given)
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
            names = ["tools", "xml_tools"] if "xml_tools" in self._template(settings) else ["tools"]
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

    def make(self, prompt: list[int], settings: Settings, scope: CacheScope | None = None) -> EngineRequest:
        """Without a `scope`, the request has that of its `cache_salt`."""
        tools = self._tools(settings)
        thinking = self._thinking(prompt, settings)
        kept = (
            *(tools.markers if tools else ()),
            *((THINK, END_THINK) if tools or needs_grammar(settings) else ()),
        )
        text = Detokenizer(self.vocabulary, prompt, settings.skip_special_tokens, kept)
        if thinking != Thinking.NEVER and END_THINK in text.skipped.values():
            thinking = Thinking.NEVER  # The text will not show where the reasoning ends.
        answer = AnswerFormat(thinking, tools, functions_of(settings.tools))
        request = EngineRequest(
            prompt, settings, text, self._end_tokens, self._context, self._drafter, answer
        )
        request.scope = scope or request.scope
        matcher = None
        if needs_grammar(settings):
            spec = GrammarSpec.of(settings, answer)
            matcher = self._grammars.matcher(spec, request.scope.pages)
            request.check_result = partial(self._grammars.check_answer, spec, settings.stop)
            request.end_tokens |= self._end_tokens  # Nothing else can follow a complete grammar.
        if matcher or settings.min_new_tokens:
            request.constraint = Constraint(
                request.tokens, matcher, settings.min_new_tokens, request.end_tokens, self.config.vocabulary
            )
        if settings.prediction and self.tokenizer is not None:
            # No answer is longer than its limit, and few tokens are longer than 16 characters.
            wanted = settings.prediction[: 16 * request.max_new_tokens].encode(errors="replace").decode()
            ids = self.tokenizer.encode(wanted, add_special_tokens=False)
            request.prediction = [token for token in ids if token < self.config.vocabulary]
        return request
