from tokenizers import Tokenizer as Backend

from specfast.text.tokenizer import Tokenizer


def ours(tokenizer):
    """Returns a tokenizer of transformers as one of ours."""
    backend = Backend.from_str(tokenizer.backend_tokenizer.to_str())
    return Tokenizer(backend, tokenizer.special_tokens_map, tokenizer.chat_template)
