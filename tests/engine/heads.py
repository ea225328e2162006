"""Builds Medusa and EAGLE-3 checkpoints for the tiny model, in their published layouts, with NumPy alone.

Each output projection is solved so that, along one greedy text, the right token has a chosen rank among the guesses.
On anything but the exact hidden states it gives noise, so the drafts that are accepted show every step to be right.
"""

import numpy as np
from safetensors.numpy import save_file

from tests.checkpoints import CONFIG, tiny_tensors, write_json
from tests.models.dense import Dense

WIDTH, VOCAB = CONFIG["hidden_size"], CONFIG["vocab_size"]
TAPS = [1, 0, 1]


def greedy(dense, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(dense.logits(text)[-1].argmax()))
    return text


def rank_of(position, depth):
    """The rank that the token at `position` gets, when it is guessed `depth` places ahead."""
    return int((position + depth) % 3 == 0)


def solve(inputs, rights, ranks, vocab):
    wanted = np.zeros((len(inputs), vocab))
    for row, right, rank in zip(wanted, rights, ranks, strict=True):
        row[[right, (right + 1) % vocab]] = (1, 2) if rank else (2, 1)
    return (np.linalg.pinv(inputs) @ wanted).T


def save(folder, file, config, tensors):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    floats = {name: np.ascontiguousarray(x, np.float32) for name, x in tensors.items() if x.dtype.kind not in "ib"}
    save_file(tensors | floats, folder / file)
    return folder


def write_medusa(folder, target, text, start, heads):
    """`text[start]` is the first output."""
    random, tensors, hidden = np.random.default_rng(0), {}, target.states(text)[-1]
    for head in range(heads):
        weight, bias = random.standard_normal((WIDTH, WIDTH)) / 16, random.standard_normal(WIDTH)
        guessed = range(start + head + 1, len(text))
        x = hidden[[position - head - 2 for position in guessed]]
        x = x + (y := x @ weight.T + bias) / (1 + np.exp(-y))
        projection = solve(x, text[guessed.start :], [rank_of(position, head + 1) for position in guessed], VOCAB)
        tensors |= {f"{head}.0.linear.weight": weight, f"{head}.0.linear.bias": bias, f"{head}.1.weight": projection}
    return save(folder, "medusa_lm_head.safetensors", {"medusa_num_heads": 2, "medusa_num_layers": 1}, tensors)


def write_eagle(folder, target, text, start, depth, *, speculators=False):
    """As EAGLE's own training saves it, or as the speculators library does."""
    random, at = np.random.default_rng(0), "layers.0" if speculators else "midlayer"
    layer = CONFIG | {"num_hidden_layers": 1, "dtype": "float32"}
    tensors = {
        name.replace("model.layers.0", at).removeprefix("model."): x for name, x in tiny_tensors(layer, 5).items()
    }
    for name in (f"{at}.self_attn.{part}_proj.weight" for part in "qkv"):
        tensors[name] = random.standard_normal((len(tensors[name]), 2 * WIDTH)) / 20
    tensors[f"{at}.hidden_norm.weight"] = random.uniform(0.5, 1.5, WIDTH)
    tensors["fc.weight"] = random.standard_normal((WIDTH, 3 * WIDTH)) / 16
    embedding = tensors["embed_tokens.weight"] if speculators else target.weights["model.embed_tokens.weight"]
    if not speculators:
        del tensors["embed_tokens.weight"]
    known = np.unique([*text, *range(0, VOCAB, 7)])
    tensors |= {"d2t": known - np.arange(len(known)), "t2d": np.isin(np.arange(VOCAB), known)}
    eagle = Dense(save(folder, "model.safetensors", layer, tensors))

    states = target.states(text)
    features = eagle.linear(np.concatenate([states[tap] for tap in TAPS], axis=1), "fc")
    inputs, rights, ranks = [], [], []
    for root in range(start, len(text) - 1):
        x = features[:root]
        for position in range(root + 1, min(root + depth + 1, len(text))):
            normed = eagle.norm(x, f"{at}.hidden_norm")
            both = np.concatenate([eagle.norm(embedding[text[1:position]], f"{at}.input_layernorm"), normed], axis=1)
            x = np.concatenate([x, eagle.layer(normed if speculators else x, both, at)[-1:]])
            inputs.append(eagle.norm(x[-1], "norm"))
            rights.append(np.searchsorted(known, text[position]))
            ranks.append(rank_of(position, position - root))
    tensors["lm_head.weight"] = solve(np.array(inputs), rights, ranks, len(known))
    config = {"transformer_layer_config": layer, "norm_before_residual": True} if speculators else layer
    config |= {"draft_vocab_size": len(known), "eagle_aux_hidden_state_layer_ids": TAPS}
    return save(folder, "model.safetensors", config, tensors)
