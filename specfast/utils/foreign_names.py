"""Knows the keywords and flags of transformers, vLLM and llama.cpp, so that an error can name ours.

A long flag is listed as its keyword, with underscores. A short flag keeps its dash.
"""

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields
from typing import ParamSpec, TypeVar

from specfast.errors import SettingError
from specfast.settings import EngineArgs, Settings

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

ENGINE_ARGUMENTS = [argument.name for argument in fields(EngineArgs)]
SETTINGS = [setting.name for setting in fields(Settings)]

# Each of our names has the foreign ones that mean the same.
_SYNONYMS = {
    "max_new_tokens": "max_tokens max_completion_tokens n_predict num_predict predict -n",
    "min_new_tokens": "min_tokens",
    "temperature": "temp",
    "seed": "-s",
    "repetition_penalty": "repeat_penalty",
    "stop": "stop_strings stop_sequences reverse_prompt -r",
    "stop_token_ids": "eos_token_id",
    "logit_bias": "-l",
    "logprobs": "top_logprobs n_probs output_scores output_logits",
    "json_schema": "guided_json json_schema_file -j -jf",
    "regex": "guided_regex",
    "choices": "guided_choice",
    "grammar": "guided_grammar grammar_file",
    "chat_template_kwargs": "default_chat_template_kwargs",
    "chat_template": "chat_template_file",
    "system": "system_prompt system_prompt_file -sys -sysf",
    "raw": "no_conversation -no-cnv",
    "progress": "use_tqdm",
    "draft": (
        "assistant_model draft_model speculative_model model_draft hf_repo_draft spec_draft_model"
        " spec_draft_hf -md -hfd"
    ),
    "speculate": "num_assistant_tokens num_speculative_tokens draft_max draft_n spec_draft_n_max",
    "dtype": "torch_dtype",
    "device": "device_map -dev",
    "max_context": "max_model_len ctx_size n_ctx num_ctx -c",
    "max_batch": "max_num_seqs parallel n_parallel -np",
    "prefix_cache": "enable_prefix_caching cache_prompt",
    "no_prefix_cache": "no_enable_prefix_caching no_cache_prompt",
    "tensor_parallel": "tensor_parallel_size tp_plan tp_size -tp",
    "threads": "n_threads -t",
    "adapter": "lora lora_path lora_modules lora_request enable_lora",
    "served_model_name": "alias -a",
    "allow_origin": "allowed_origins",
}
# These have no exact counterpart. Our names are in braces, to be spelt as keywords or as flags.
_ADVICE = {
    "a {temperature} above 0 samples, and 0 is greedy": "do_sample",
    "{max_new_tokens} limits the answer, and {max_context} prompt and answer together": "max_length",
    "{min_new_tokens} counts the answer without the prompt": "min_length",
    "give the prompt several times, each with its own {seed}": "n best_of num_return_sequences",
    "there is no beam search; a {temperature} of 0 is greedy": (
        "num_beams use_beam_search length_penalty early_stopping"
    ),
    "the filters are {top_k}, {top_p} and {min_p}": (
        "typical_p typical epsilon_cutoff eta_cutoff top_n_sigma top_nsigma tfs_z mirostat mirostat_mode"
        " xtc_probability dynatemp_range samplers"
    ),
    "the penalties are {repetition_penalty}, {presence_penalty} and {frequency_penalty}, over all tokens": (
        "no_repeat_ngram_size repeat_last_n dry_multiplier penalty_alpha"
    ),
    "a {logit_bias} of -inf forbids a token": "bad_words bad_words_ids suppress_tokens sequence_bias",
    "{stop} and {stop_token_ids} end an answer": "stopping_criteria",
    "{json_schema}, {regex} and {grammar} constrain an answer": (
        "response_format structured_outputs guided_decoding logits_processor logits_processors"
    ),
    "it is a variable of the template, and goes into {chat_template_kwargs}": (
        "enable_thinking reasoning_effort add_generation_prompt continue_final_message documents"
    ),
    "give each setting by itself, such as {temperature} and {max_new_tokens}": (
        "sampling_params generation_config override_generation_config"
    ),
    "the commands stream by themselves, and an Engine has the method stream": "stream streamer",
    "an Engine's method score gives a prompt's log-probabilities": "prompt_logprobs",
    "a system prompt is the first of a chat's messages": "system",
    "{draft} names the drafter, and {speculate} how much it drafts": "speculative_config spec_type",
    "set {draft} to lookup": "prompt_lookup_num_tokens ngram_prompt_lookup_max",
    "{quantize} takes int8 or int4, and a quantized checkpoint is recognised without it": (
        "quantization quantization_config load_in_4bit load_in_8bit -q"
    ),
    "{device} chooses the CPU or a GPU, which then holds all layers": (
        "n_gpu_layers gpu_layers -ngl main_gpu -mg cpu_offload_gb"
    ),
    "{tensor_parallel} shares the model among GPUs": "tensor_split -ts split_mode -sm pipeline_parallel_size",
    "{cache_tokens} sets the size of the KV cache": "gpu_memory_utilization kv_cache_memory_bytes swap_space",
    "the KV cache's type follows {dtype}": "kv_cache_dtype cache_type_k cache_type_v -ctk -ctv",
    "prefill is chunked by itself, and {max_batch} limits the requests that run at once": (
        "batch_size n_batch -b ubatch_size -ub max_num_batched_tokens enable_chunked_prefill"
    ),
    "turn {cuda_graphs} off": "enforce_eager",
    "leave it out, since a checkpoint's own code is never run": "trust_remote_code",
    "leave it out, since that is chosen automatically": (
        "attn_implementation flash_attn -fa jinja use_cache low_cpu_mem_usage cont_batching -cb"
        " enable_auto_tool_choice tool_call_parser reasoning_parser reasoning_format"
    ),
    "leave it out, since prompts are never padded": "pad_token_id attention_mask padding",
    "the model is the first argument: a hub id, a folder, a GGUF file or OWNER/REPO:Q4_K_M": (
        "model -m model_path hf_repo -hf hf_file gguf_file pretrained_model_name_or_path"
    ),
    "the prompt is an argument without a name": "prompt -p prompts messages input_ids prompt_token_ids",
    "pipe the file into `specfast generate MODEL -`": "file -f",
    "`specfast chat` holds a conversation": "interactive -i conversation -cnv",
}
_OURS = {foreign: ours for ours, names in _SYNONYMS.items() for foreign in names.split()}
_ADVICE_FOR = {foreign: advice for advice, names in _ADVICE.items() for foreign in names.split()}


def our_name(name: str) -> str | None:
    return _OURS.get(name)


def advice(name: str, spell: Callable[[str], str] = str) -> str | None:
    """Returns what to do in place of a foreign name that has no synonym. `spell` writes one of our names."""
    text = _ADVICE_FOR.get(name)
    return text and re.sub(r"\{(\w+)\}", lambda found: spell(found[1]), text)


def _remedy(name: str, known: Collection[str]) -> str:
    ours = our_name(name) or name
    if ours in known:
        return f"specfast calls it {ours}"
    if ours in ENGINE_ARGUMENTS:
        return f"{ours} is an argument of Engine"
    if ours in SETTINGS:
        return f"{ours} is a setting of generate and stream"
    if text := advice(ours):
        return text
    if similar := difflib.get_close_matches(name, known, n=1, cutoff=0.8):
        return f"did you mean {similar[0]}?"
    return f"the settings are {', '.join(known)}"


def check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise SettingError(f"there is no setting {name!r} here: {_remedy(name, known)}")


def with_checked_keywords(method: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes a method refuse an unknown keyword with `check_keywords`, in place of Python's TypeError."""
    known = [name for name in inspect.signature(method).parameters if name != "self"]

    @functools.wraps(method)
    def checked(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        check_keywords(keywords, known)
        return method(*arguments, **keywords)

    return checked
