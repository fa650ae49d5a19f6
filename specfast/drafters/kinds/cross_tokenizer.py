"""Drafts with a language model that has another tokenizer than the target.

The model reads the text in its own tokens, and a chat in its own template. It grows its tree in those
tokens too, with the noise of the target's that have the same text. The host then translates the tree.
"""

import sys
from contextlib import suppress

import torch

from specfast.backends.state import NODES, PAGE
from specfast.drafters.host_trees import TreeTranslator
from specfast.drafters.kinds.draft_model import DraftModel, DraftModelProposer
from specfast.errors import PromptError
from specfast.models.decoder import Decoder
from specfast.runtime.block_table import BlockTable
from specfast.runtime.kv_pool import KVPool
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import Target
from specfast.text.prompts import ChatTokens, PromptEncoder
from specfast.text.retokenizer import RECUT, Retokenizer, TokenSet
from specfast.utils.sequences import common_start


class CrossTokenizerModel(DraftModel):
    samples = False

    def __init__(
        self, decoder: Decoder, pool: KVPool, target: Target, draft_tokens: TokenSet, target_tokens: TokenSet
    ) -> None:
        self.to_target = Retokenizer(draft_tokens, target_tokens)
        self.to_drafter = Retokenizer(target_tokens, draft_tokens)
        ids = torch.tensor(self.to_target.first_tokens(), dtype=torch.int32, device=decoder.backend.device)
        super().__init__(decoder, pool, target, ids)
        self.draft_model = None
        self._encoder = PromptEncoder(draft_tokens.tokenizer, draft_tokens.size, sys.maxsize)
        self._start: list[int] = draft_tokens.tokenizer.encode("")

    def proposer(self, request: RequestState, block_table: BlockTable) -> "CrossTokenizerProposer":
        return CrossTokenizerProposer(request, self, block_table)

    def own_prompt(self, prompt: list[int]) -> list[int]:
        if isinstance(prompt, ChatTokens) and prompt.messages:
            with suppress(PromptError):  # The drafter has no template, or one that refuses these messages.
                return self._encoder.encode(prompt.messages, {"continue_final_message": prompt.continued}, 1)
        tokens = list(self.to_drafter.convert(prompt))
        return (tokens if tokens[: len(self._start)] == self._start else self._start + tokens) or [0]


class CrossTokenizerProposer(DraftModelProposer):
    translator: TreeTranslator

    def __init__(self, request: RequestState, model: CrossTokenizerModel, targets_table: BlockTable) -> None:
        super().__init__(request, model, targets_table)
        self.translator = TreeTranslator(model.to_target, model.to_drafter)
        self._own_prompt = model.own_prompt
        self._text = []
        self._block_table.lookahead = RECUT
        self._translated = 0  # The text covers this many of the request's tokens.

    def sync(self) -> None:
        if not self._translated:
            self._text = self._own_prompt(self.request.prompt)
            self._translated = len(self.request.prompt)
            super().sync()
        if new := self.request.tokens[self._translated :]:
            self._translated += len(new)
            self._append(new)
        super().sync()

    def _append(self, tokens: list[int]) -> None:
        """Retokenizes the end of the text with these target tokens added. Unchanged tokens stay cached."""
        table = self._block_table
        seen = self._seen
        text = self._text
        # Pages in the prefix cache are shared with other requests, so their tokens must not change.
        count = min(RECUT, len(seen) - 1 - len(table.hashes) * PAGE, len(text) - 1)
        if self._recurrent:  # A state cannot take back what it has read.
            count = min(count, self.pending_rows)
        old = text[len(text) - count :]
        new = list(self.translator.to_drafter.convert(tokens, old))
        cached = seen[len(seen) - count : table.num_computed]
        if table.num_computed == len(seen):
            cached += self._drafted_in_place()
        kept = len(seen) - count + common_start(cached, new)
        seen[len(seen) - count :] = text[len(text) - count :] = new
        computed = min(kept, len(seen) - 1, kept if cached else table.num_computed)
        if computed > table.num_computed:
            self._keep_nodes(computed - table.num_computed)
        elif not self._recurrent:
            table.num_computed = computed
        self._synced = len(text)
        self.translator.keys = []

    def _drafted_in_place(self) -> list[int]:
        """Returns the tokens of the last tree whose cache entries lie at their positions."""
        keys = self.translator.keys
        length = next((index for index, key in enumerate(keys) if key % NODES != index), len(keys))
        return [key // NODES for key in keys[:length]]

    def advance(self, top_ks: object) -> None:
        """Does nothing, since only the next `sync` can tell which of its tokens the text has."""
