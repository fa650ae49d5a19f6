"""Writes an answer as a message and its stream of events."""

import json

from specfast.server.errors import ApiError
from specfast.server.replies import Block, BlockReply, Json

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}
_SIGNATURE = "unsigned"  # Clients send reasoning back only if it has one.
# Each kind of block has the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    id_prefix = "msg_"
    keep_alive = 'event: ping\ndata: {"type": "ping"}\n\n'

    def opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self.whole()}]

    def closing(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._ending(), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def failure(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def whole(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [_content(block) for block in self._blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        ending = self._answer.ending
        if ending == "stop" and (stop := self._answer.request.output.stops.found):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": _STOP_REASONS[ending], "stop_sequence": None}

    def _usage(self) -> Json:
        """In this protocol, the input leaves out what was cached."""
        return {
            "input_tokens": self._prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._new_tokens,
            "output_tokens_details": {"thinking_tokens": self._answer.reasoning_tokens},
        }

    def _start(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def _delta(self, block: Block, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def _stop(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return [{"type": "content_block_delta", "index": block.index, "delta": signature}, stop]


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.pieces else ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.name,
        "input": json.loads(block.text or "{}"),
    }
