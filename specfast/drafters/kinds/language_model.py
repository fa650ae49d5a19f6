"""Opens a language model as a drafter, with the target's tokenizer or with another."""

from specfast.backends.formats import INT4, INT8
from specfast.checkpoint.files import ModelFiles
from specfast.drafters.kinds.cross_tokenizer import CrossTokenizerModel
from specfast.drafters.kinds.draft_model import DraftModel
from specfast.drafters.recurrent import state_bytes
from specfast.drafters.registry import DrafterSpec, register
from specfast.loader.loader import Loader
from specfast.loader.shard import Shard
from specfast.loader.spec import ModelSpec
from specfast.models.families import read_config
from specfast.text.retokenizer import TokenSet
from specfast.text.tokenizer_files import load_tokenizer, same_files

# A drafter of another family has a pool of this many tokens for each request slot, or of its own context.
# So it takes little from the memory for the target's context.
_TOKENS_PER_SLOT = 2048


@register(lambda config: True, priority=-4)  # Whatever no other kind claims is taken for a language model.
def open_language_model(files: ModelFiles, loader: Loader) -> DrafterSpec:
    config = read_config(files)
    tokenizer = loader.tokenizer
    draft_tokenizer = None if tokenizer is None or same_files(files, loader.files) else load_tokenizer(files)
    # A whole model can be calibrated, and then drafts about as well in int4 as in int8.
    format = INT4 if loader.draft_format == INT8 else loader.draft_format
    spec = loader.open_beside(files, ModelSpec.estimate(files.name, Shard(config), format), format)
    states = state_bytes(config, loader.backend, loader.max_batch, loader.prefix_cache)
    per_slot = state_bytes(config, loader.backend, loader.max_batch + 1, loader.prefix_cache) - states
    weights = spec.weight_bytes(loader.backend) + states
    cache = spec.bytes_per_token(loader.backend)
    if tokenizer is None or draft_tokenizer is None or tokenizer.has_same_tokens(draft_tokenizer):
        # It must not propose ids that only the padding of its own vocabulary has.
        shared = min(config.vocabulary, loader.config.vocabulary)
        return DrafterSpec(
            lambda target: DraftModel(*loader.load_beside(target, spec, shared), target),
            weights,
            cache,
            bytes_per_slot=per_slot,
        )
    most = max(config.default_context or config.context, _TOKENS_PER_SLOT * loader.max_batch)
    sets = [
        TokenSet(draft_tokenizer, config.vocabulary, config.end_tokens),
        TokenSet(tokenizer, loader.config.vocabulary, loader.config.end_tokens),
    ]
    return DrafterSpec(
        lambda target: CrossTokenizerModel(
            *loader.load_beside(target, spec, config.vocabulary, most), target, *sets
        ),
        weights,
        cache,
        most,
        per_slot,
    )
