"""Writes an answer as a response object and its stream of events."""

import itertools
import time
from typing import Any

from specfast.server.errors import ApiError
from specfast.server.replies import Block, BlockReply, Json
from specfast.server.responses.body import ResponsesBody
from specfast.server.service import Job

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponsesReply(BlockReply):
    id_prefix = "resp_"

    def __init__(self, job: Job, model: str) -> None:
        super().__init__(job, model)
        self._created = int(time.time())
        self._numbers = itertools.count()

    def opening(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(f"response.{name}", response=response) for name in ("created", "in_progress")]

    def closing(self) -> list[Json]:
        response = self.whole()
        return [self._event(f"response.{response['status']}", response=response)]

    def failure(self, error: ApiError) -> list[Json]:
        """OpenAI's clients raise for the key "error", and others wait for the failed response."""
        details = error.body()["error"]
        flat = {key: details[key] for key in ("code", "message", "param")}
        failed = self._response("failed", error={"code": "server_error", "message": details["message"]})
        return [self._event("error", **flat, error=details), self._event("response.failed", response=failed)]

    def whole(self) -> Json:
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._new_tokens,
            "output_tokens_details": {"reasoning_tokens": self._answer.reasoning_tokens},
            "total_tokens": self._prompt_tokens + self._new_tokens,
        }
        if self._answer.ending == "length":
            return self._response(
                "incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"}
            )
        return self._response("completed", usage=usage)

    def _response(self, status: str, **fields: Any) -> Json:
        body = self._job.body
        assert isinstance(body, ResponsesBody)
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": [self._item(block) for block in self._blocks],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "temperature": self._job.settings.temperature,
            "top_p": self._job.settings.top_p,
            **body.model_dump(include={"instructions", "tools", "tool_choice", "parallel_tool_calls"}),
            **fields,
        }

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": name, "sequence_number": next(self._numbers), **fields}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix(self.id_prefix)}{block.index}"

    def _item(self, block: Block) -> Json:
        status = "completed" if block.is_complete else "incomplete"
        item = {"id": self._item_id(block), "status": "in_progress" if block is self._open else status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {**item, "type": "function_call", **call}
        content = [_part(block)] if block.pieces else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _block_event(self, name: str, block: Block, /, **fields: Any) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        if name.startswith(_EVENT_NAMES["text"]):
            fields["logprobs"] = []
        return self._event(name, **place, **fields)

    def _start(self, block: Block) -> list[Json]:
        events = [self._event("response.output_item.added", output_index=block.index, item=self._item(block))]
        if block.kind != "call":
            events.append(self._block_event("response.content_part.added", block, part=_part(block)))
        return events

    def _delta(self, block: Block, text: str) -> Json:
        return self._block_event(f"{_EVENT_NAMES[block.kind]}.delta", block, delta=text)

    def _stop(self, block: Block) -> list[Json]:
        done = f"{_EVENT_NAMES[block.kind]}.done"
        if block.kind != "call":
            events = [
                self._block_event(done, block, text=block.text),
                self._block_event("response.content_part.done", block, part=_part(block)),
            ]
        elif block.is_complete:
            events = [self._block_event(done, block, name=block.name, arguments=block.text)]
        else:  # Clients run a call as soon as it is done, whatever its status.
            return []
        return [
            *events,
            self._event("response.output_item.done", output_index=block.index, item=self._item(block)),
        ]


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
