"""OLMo 2, which norms each sublayer's result and not its input, and its queries and keys across all heads."""

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.architectures import Architecture
from specfast.models.config import ModelConfig
from specfast.models.families.common import Family, llama_like, sliding_window

# llama.cpp gives OLMo 3 the same architecture, and then adds this key.
_GGUF = Architecture("olmo2", keys={"sliding_window": "attention.sliding_window"})


def olmo2(config: Fields) -> ModelConfig:
    model = llama_like(config.with_defaults(rms_norm_eps=1e-5))
    if sliding_window(config, model.context):
        raise config.refuse("OLMo 2 has no sliding_window, and OLMo 3 is not supported")
    model = model.with_attention(wide_norm=model.final_norm)
    return model.with_layers(input_norm=None, result_norm=model.final_norm)


FAMILIES = (Family("olmo2", "OLMo 2", olmo2, _GGUF),)
