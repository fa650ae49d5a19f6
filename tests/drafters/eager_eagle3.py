"""A tiny EAGLE-3 checkpoint in its authors' layout, and its forward pass in plain PyTorch."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.drafters import oracle

HEADS, KV_HEADS, SIZE, WIDTH, EPS = 4, 2, 12, 50, 1e-2


def save(folder, hidden=oracle.HIDDEN, reduced=True, embedding=False, **more):
    offsets, known = oracle.reduced_vocabulary()
    own = len(offsets) if reduced else oracle.VOCABULARY
    config = {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1,
        "hidden_size": hidden, "vocab_size": oracle.VOCABULARY, "draft_vocab_size": own,
        "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": SIZE,
        "intermediate_size": WIDTH, "rms_norm_eps": EPS, "max_position_embeddings": 16, **more,
    }  # fmt: skip
    layer = {
        "self_attn.q_proj": (HEADS * SIZE, 2 * hidden), "self_attn.o_proj": (hidden, HEADS * SIZE),
        "self_attn.k_proj": (KV_HEADS * SIZE, 2 * hidden), "self_attn.v_proj": (KV_HEADS * SIZE, 2 * hidden),
        "mlp.gate_proj": (WIDTH, hidden), "mlp.up_proj": (WIDTH, hidden), "mlp.down_proj": (hidden, WIDTH),
        "hidden_norm": [hidden], "input_layernorm": [hidden], "post_attention_layernorm": [hidden],
    }  # fmt: skip
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (hidden, 3 * oracle.HIDDEN), "norm": [hidden], "lm_head": (own, hidden)}
    shapes |= {"embed_tokens": (oracle.VOCABULARY, hidden)} if embedding else {}
    torch.manual_seed(4)
    tensors = {
        f"{name}.weight": torch.randn(shape) * 0.2 + ("norm" in name) for name, shape in shapes.items()
    }
    tensors["fc.weight"] *= 0.05  # The features are then no larger than what the layer adds.
    folder.mkdir()
    save_file(tensors | ({"d2t": offsets, "t2d": known} if reduced else {}), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def oracle_of(folder, target, numbers=(2, 2, 2)):
    w, model = load_file(folder / "model.safetensors"), oracle.load_target(target)
    embedding = w.get("embed_tokens.weight", model.model.embed_tokens.weight)

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], w[name + ".weight"], EPS)

    def linear(x, name):
        return x @ w[f"midlayer.{name}_proj.weight"].T

    def layer(features, tokens):
        u = torch.cat(
            [norm(embedding[tokens], "midlayer.input_layernorm"), norm(features, "midlayer.hidden_norm")], -1
        )
        q, k, v = (linear(u, f"self_attn.{name}").unflatten(1, (-1, SIZE)).transpose(0, 1) for name in "qkv")
        turn = torch.polar(
            torch.ones(()), torch.arange(len(u))[:, None] * 1e4 ** -(torch.arange(0, SIZE, 2) / SIZE)
        )
        q, k = (
            torch.cat([z.real, z.imag], -1) for z in (torch.complex(*x.chunk(2, -1)) * turn for x in (q, k))
        )
        attended = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, enable_gqa=True)[
            0
        ]
        h = features + linear(attended.transpose(0, 1).flatten(1), "self_attn.o")
        u = norm(h, "midlayer.post_attention_layernorm")
        return (h + linear(F.silu(linear(u, "mlp.gate")) * linear(u, "mlp.up"), "mlp.down"))[-1:]

    def after(text, length):
        known = oracle.features(model, text[:-1], numbers) @ w["fc.weight"].T

        def logits(path):
            features = known
            for depth in range(len(path) + 1):
                features = torch.cat([features, layer(features, text[1:] + path[:depth])])
            return oracle.in_targets_ids(norm(features[-1], "norm") @ w["lm_head.weight"].T, w.get("d2t"))

        return logits

    return after
