"""Names Gemma 4's assistant and reads its GGUF files. It is no language model, but a kind of drafter."""

from specfast.checkpoint.fields import Fields
from specfast.models.families import gemma4

MODEL_TYPES = "gemma4_assistant", "gemma4_unified_assistant"


class _AssistantGguf(gemma4.Gemma4Gguf):
    def original_name(self, metadata: Fields, name: str) -> str:
        return super().original_name(metadata, name.removeprefix("nextn."))


_KEYS = {**gemma4.GGUF.keys, "backbone_hidden_size": "embedding_length_out"}
GGUF = _AssistantGguf("gemma4-assistant", gemma4.GGUF.names, _KEYS)
