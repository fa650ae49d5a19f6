"""Tiny checkpoints of DFlash and of what builds on it, and their forward pass in plain PyTorch."""

import json
import math

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

HEADS, KV_HEADS, SIZE, WIDTH, THETA, EPS, MASK = 4, 2, 12, 50, 300.0, 1e-2, 200
RANK, TOP_K, TAPS, GROUP = 10, 6, 3, 6
JETSPEC = {"section": {"causal_head": True}}
DSPARK = {"architectures": ["Qwen3DSparkModel"], "markov_rank": RANK, "markov_head_type": "vanilla"}
DFLASH2 = {
    "architectures": ["DFlash2DraftModel"],
    "section": {
        "conv_kernel_size": TAPS,
        "conv_group_size": GROUP,
        "selector_rank": RANK,
        "selector_top_k": TOP_K,
    },
}


def save(folder, target, layer_ids=(1, 0), layers=2, section=(), **more):
    shape = json.loads((target / "config.json").read_text())
    mask = min(MASK, shape["vocab_size"] - 1)
    hidden, config = shape["hidden_size"], {
        "architectures": ["DFlashDraftModel"], "model_type": "qwen3", "block_size": 6,
        "dflash_config": {"mask_token_id": mask, "target_layer_ids": list(layer_ids), **dict(section)},
        "hidden_size": shape["hidden_size"], "vocab_size": shape["vocab_size"],
        "num_target_layers": shape["num_hidden_layers"], "num_hidden_layers": layers,
        "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": SIZE,
        "intermediate_size": WIDTH, "rope_theta": THETA, "rms_norm_eps": EPS, **more,
    }  # fmt: skip
    shapes = {
        "fc.weight": (hidden, len(layer_ids) * hidden),
        "hidden_norm.weight": [hidden],
        "norm.weight": [hidden],
    }
    for layer in (f"layers.{index}." for index in range(layers)):
        for name, matrix in {
            "self_attn.q": (HEADS * SIZE, hidden), "self_attn.o": (hidden, HEADS * SIZE),
            "self_attn.k": (KV_HEADS * SIZE, hidden), "self_attn.v": (KV_HEADS * SIZE, hidden),
            "mlp.gate": (WIDTH, hidden), "mlp.up": (WIDTH, hidden), "mlp.down": (hidden, WIDTH),
        }.items():  # fmt: skip
            shapes[f"{layer}{name}_proj.weight"] = matrix
            if more.get("attention_bias") and "attn" in name:
                shapes[f"{layer}{name}_proj.bias"] = matrix[:1]
        shapes |= {f"{layer}{name}_layernorm.weight": [hidden] for name in ("input", "post_attention")}
        shapes |= {f"{layer}self_attn.{name}_norm.weight": [SIZE] for name in "qk"}
        for name in ("attention", "mlp") * ("selector_rank" in section):
            shapes[f"{layer}{name}_conv.base_kernel"] = 2, TAPS, hidden
            shapes[f"{layer}{name}_conv.kernel_projection.weight"] = 2 * TAPS * hidden // GROUP, hidden
    vocabulary = shape["vocab_size"]
    if "selector_rank" in section:
        shapes |= {
            f"candidate_selector.{name}_codebook": (vocabulary, RANK) for name in ("predecessor", "successor")
        }
        shapes["candidate_selector.hidden_projection.weight"] = RANK, hidden
    if "markov_rank" in more:
        config |= config.pop("dflash_config")
        shapes |= {f"{name}.weight": (vocabulary, hidden) for name in ("embed_tokens", "lm_head")}
    if more.get("markov_rank"):
        shapes |= {f"markov_head.markov_w{index}.weight": (vocabulary, RANK) for index in (1, 2)}
        shapes |= {"confidence_head.proj.weight": (1, hidden + RANK), "confidence_head.proj.bias": [1]}
    torch.manual_seed(3)
    folder.mkdir()
    save_file(
        {name: torch.randn(shape) * 0.2 + ("norm" in name) for name, shape in shapes.items()},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _block(folder, target, text, length, sees=lambda layer, behind: behind == behind):
    """Returns the outputs and logits for `length` more tokens. `sees` masks keys by their distance behind."""
    w, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    model = AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)
    masks = length - ("markov_rank" in config)
    positions = torch.arange(len(text) + masks)
    turn = torch.polar(torch.ones(()), positions[:, None] * THETA ** -(torch.arange(0, SIZE, 2) / SIZE))

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], w[name + ".weight"], EPS)

    def linear(x, name):
        return F.linear(x, w[name + ".weight"], w.get(name + ".bias"))

    def heads(x, name):
        return linear(x, name + "_proj").unflatten(1, (-1, SIZE)).transpose(0, 1)

    def turned(x, name):
        z = torch.complex(*norm(heads(x, name), name + "_norm").chunk(2, -1)) * turn[-len(x) :]
        return torch.cat([z.real, z.imag], -1)

    def convolved(u, name, sublayer):
        if name + ".base_kernel" not in w:
            return sublayer(u)
        dynamic = (
            linear(u, name + ".kernel_projection").view(len(u), 2, TAPS, -1).repeat_interleave(GROUP, -1)
        )
        before, after = (w[name + ".base_kernel"] + dynamic).unbind(1)

        def convolve(x, taps):
            return sum(taps[:, tap] * F.pad(x, (0, 0, tap, 0))[: len(x)] for tap in range(TAPS))

        return convolve(sublayer(convolve(u, before)), after)

    def attention(u):
        name = layer + "self_attn."
        both, seen = torch.cat([context, u]), sees(index, positions[-len(u) :, None] - positions)
        q, k, v = turned(u, name + "q"), turned(both, name + "k"), heads(both, name + "v")
        attended = F.scaled_dot_product_attention(q[None], k[None], v[None], seen, enable_gqa=True)[0]
        return linear(attended.transpose(0, 1).flatten(1), name + "o_proj")

    def mlp(u):
        return linear(
            F.silu(linear(u, layer + "mlp.gate_proj")) * linear(u, layer + "mlp.up_proj"),
            layer + "mlp.down_proj",
        )

    own = config.get("dflash_config", config)
    states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    features = torch.cat([states[layer + 1][0] for layer in own["target_layer_ids"]], -1)
    context = norm(linear(features, "fc"), "hidden_norm")
    embed = model.model.embed_tokens
    block = torch.tensor(text[-1:] + [own["mask_token_id"]] * masks)
    x = embed.weight[block] if "speculators_model_type" in config else embed(block)
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}."
        x = x + convolved(norm(x, layer + "input_layernorm"), layer + "attention_conv", attention)
        x = x + convolved(norm(x, layer + "post_attention_layernorm"), layer + "mlp_conv", mlp)
    outputs = norm(x, "norm")[-length:]
    scores = model.lm_head(outputs)
    cap = config.get("final_logit_softcapping")
    return outputs, cap * torch.tanh(scores / cap) if cap else scores


def logits(*arguments):
    return _block(*arguments)[1]


def oracle_of(folder, target, *sees):
    w = load_file(folder / "model.safetensors")

    def after(text, length):
        outputs, block = _block(folder, target, text, length, *sees)

        def child_logits(path):
            own, parent = block[len(path)], (text + path)[-1]
            if "markov_head.markov_w1.weight" in w:
                return own + w["markov_head.markov_w2.weight"] @ w["markov_head.markov_w1.weight"][parent]
            if "candidate_selector.successor_codebook" in w:
                gates = w["candidate_selector.hidden_projection.weight"] @ outputs[len(path)]
                bias = w["candidate_selector.successor_codebook"] @ (
                    w["candidate_selector.predecessor_codebook"][parent] * gates
                )
                return (own + bias).masked_fill(own < own.topk(TOP_K).values[-1], -math.inf)
            return own

        return child_logits

    return after


def check(engine, folder, target, prompt, rounds, *sees, **settings):
    """Compares the drafter's logits in each round, and returns the chunks."""
    text, chunks = list(prompt), []
    engine.target.backend.queue.asynchronous = False  # Each chunk then comes before the next round.
    for chunk in engine.stream(prompt, max_new_tokens=100, ignore_eos=True, **settings):
        if chunks:
            length = settings["speculate"] if isinstance(settings["speculate"], int) else 5
            found = engine.speculator.decoder.logits[:length].cpu()
            torch.testing.assert_close(found, logits(folder, target, text, length, *sees), atol=2e-4, rtol=0)
        text += chunk.token_ids
        chunks.append(chunk)
        if len(chunks) > rounds:
            return chunks
    raise AssertionError("it ended early")
