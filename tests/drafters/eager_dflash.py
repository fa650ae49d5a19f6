"""A tiny DFlash checkpoint, and its forward pass in plain PyTorch."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM

HEADS, KV_HEADS, SIZE, WIDTH, THETA, EPS, MASK = 4, 2, 12, 50, 300.0, 1e-2, 200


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
    torch.manual_seed(3)
    folder.mkdir()
    save_file(
        {name: torch.randn(shape) * 0.2 + ("norm" in name) for name, shape in shapes.items()},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def logits(folder, target, text, length, sees=lambda layer, behind: behind == behind):
    """Returns the logits of `length` more tokens. `sees` masks keys by their distance behind the query."""
    w, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    model = LlamaForCausalLM.from_pretrained(target).requires_grad_(False)
    positions = torch.arange(len(text) + length)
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

    states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    features = torch.cat([states[layer + 1][0] for layer in config["dflash_config"]["target_layer_ids"]], -1)
    context = norm(linear(features, "fc"), "hidden_norm")
    x = model.model.embed_tokens(torch.tensor(text[-1:] + [MASK] * length))
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}."
        u, attention = norm(x, layer + "input_layernorm"), layer + "self_attn."
        both, seen = torch.cat([context, u]), sees(index, positions[-len(x) :, None] - positions)
        q, k, v = turned(u, attention + "q"), turned(both, attention + "k"), heads(both, attention + "v")
        attended = F.scaled_dot_product_attention(q[None], k[None], v[None], seen, enable_gqa=True)[0]
        x = x + linear(attended.transpose(0, 1).flatten(1), attention + "o_proj")
        u, mlp = norm(x, layer + "post_attention_layernorm"), layer + "mlp."
        x = x + linear(F.silu(linear(u, mlp + "gate_proj")) * linear(u, mlp + "up_proj"), mlp + "down_proj")
    return model.lm_head(norm(x, "norm"))[1:]


def check(engine, folder, target, prompt, rounds, *sees, **settings):
    """Compares the drafter's logits in each round, and returns the chunks."""
    text, chunks = list(prompt), []
    engine.loop.scheduler.queue.asynchronous = False  # Each chunk then comes before the next round.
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
