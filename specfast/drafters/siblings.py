"""The drafter that `draft="auto"` takes for a target on the hub."""

import re

_LLAMA_3 = r"meta-llama/(Meta-)?Llama-3(\.[123])?-(3|8|70|405)B"
_SIBLINGS = {  # the first that matches
    r"meta-llama/(Meta-)?Llama-3\.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    r"Qwen/Qwen3-4B": "z-lab/Qwen3-4B-DFlash-b16",
    r"Qwen/Qwen3-8B": "z-lab/Qwen3-8B-DFlash-b16",
    r"HuggingFaceTB/SmolLM2-(360M|1\.7B)": "HuggingFaceTB/SmolLM2-135M",
    r"HuggingFaceTB/SmolLM2-(360M|1\.7B)-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    r"meta-llama/Llama-2-(7|13)b(-chat)?-hf": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    r"meta-llama/Llama-2-70b-hf": "meta-llama/Llama-2-7b-hf",
    r"meta-llama/Llama-2-70b-chat-hf": "meta-llama/Llama-2-7b-chat-hf",
    _LLAMA_3: "meta-llama/Llama-3.2-1B",
    _LLAMA_3 + "-Instruct": "meta-llama/Llama-3.2-1B-Instruct",
}


def sibling(target: str) -> str | None:
    for pattern, draft in _SIBLINGS.items():
        if re.fullmatch(pattern, target, re.IGNORECASE):
            return draft
    return None
