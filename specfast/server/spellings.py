"""Knows what other servers call their parameters, so that each is either met or refused."""

from collections.abc import Collection
from typing import Any

from specfast.server.errors import ApiError
from specfast.server.fields import snake_case, unsupported

# Each of these names, from llama.cpp, SGLang, Ollama and others, has the same meaning as ours.
_ALIASES = {
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens", "max_output_tokens"), "max_tokens"),
    "min_new_tokens": "min_tokens",
    **dict.fromkeys(("n_cmpl", "num_return_sequences"), "n"),
    "random_seed": "seed",
    "repeat_penalty": "repetition_penalty",
    "sampling_seed": "seed",
    **dict.fromkeys(("stop_sequences", "stopping_strings"), "stop"),
    **dict.fromkeys(
        ("thinking_budget", "thinking_budget_tokens", "thinking_token_budget"), "reasoning_budget"
    ),
}
# Each of these has its key in structured_outputs.
_CONSTRAINTS = {
    **dict.fromkeys(("guided_json", "json_schema", "response_schema"), "json"),
    **dict.fromkeys(("guided_regex", "regex", "regex_pattern"), "regex"),
    **dict.fromkeys(("guided_grammar", "grammar", "grammar_string", "ebnf"), "grammar"),
    **dict.fromkeys(("guided_choice", "choices"), "choice"),
}
# These would change the answer, and are not supported. Each has the values that do not ask for it.
_LACKING: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "mirostat_mode", "n_indent"), (0,)),
    **dict.fromkeys(("n_probs", "no_repeat_ngram_size", "top_a", "xtc_probability"), (0,)),
    **dict.fromkeys(("num_beams", "tfs", "tfs_z", "typ_p", "typical_p"), (1,)),
    **dict.fromkeys(("grammar_lazy", "no_stop_trim", "safe_prompt"), (False,)),
    **dict.fromkeys(("format", "instructions", "lora_path", "stop_regex", "system", "system_prompt"), ("",)),
    **dict.fromkeys(
        ("extra_body", "nvext", "options", "parameters", "reasoning", "sampling_params", "text"), ({},)
    ),
    **dict.fromkeys(("images", "lora"), ([],)),
    **dict.fromkeys(
        ("custom_logit_processor", "max_length", "guided_whitespace_pattern", "output_config"), ()
    ),
    **dict.fromkeys(("enable_thinking", "think", "thinking"), ()),
    "do_sample": (True,),
    "repeat_last_n": (-1,),
    "t_max_predict_ms": (-1, 0),
    "top_n_sigma": (-1, 0),
}
_UNLIMITED = 2**31


def _put(given: dict[str, Any], name: str, value: Any, alias: str) -> None:
    if given.setdefault(name, value) != value:
        raise ApiError(400, f"{alias} contradicts another spelling of {name}: give one of them", alias)


def respell(given: dict[str, Any], own: Collection[str]) -> None:
    """Brings a body's parameters under our names, and refuses those that we lack. `own` are its route's."""
    for key in given:
        if key != (meant := snake_case(key)) and (meant in _ALIASES or meant in _CONSTRAINTS):
            raise ApiError(400, f"{key} is spelled {meant}", key)
    for alias, name in _ALIASES.items():
        if alias in given:
            _put(given, name, given.pop(alias), alias)
    if given.get("max_tokens") == -1:
        given["max_tokens"] = _UNLIMITED
    if given.get("reasoning_budget") == -1 and "reasoning_budget" in own:
        given["reasoning_budget"] = _UNLIMITED
    for alias, name in _CONSTRAINTS.items():
        value = given.pop(alias, "")
        if value != "" and isinstance(structured := given.setdefault("structured_outputs", {}), dict):
            _put(structured, name, value, alias)
    if given.get("repetition_penalty", 1) == 1:  # Without a penalty, its window is idle.
        given.pop("repeat_last_n", None)
    for name in sorted(given.keys() & _LACKING.keys() - set(own)):
        if given.pop(name) not in _LACKING[name]:
            raise unsupported(name)
