"""Writes tiny checkpoints, with no PyTorch. The same arguments always give the same weights."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

BOS, EOS, END_OF_TURN = 0, 1, 2
SPECIAL_TOKENS = ["<s>", "</s>", "<|end|>"]
TOKENIZER_SIZE = 500
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('unknown role') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "dtype": "bfloat16",
}
WORDS = """the of and to in is it that was for on are as with his they at be this from have or by one had not but what
all were when we there can an your which their said if do will each about how up out them then she many some so these
would other into has more her two like him see time could no make than first been its who now people my made over did
down only way find use may water long little very after words called just where most know get through back much before
go good new write our used me man too any day same right look think also around another came come work three"""


def write_tiny_llama(folder, *, seed=0, **config_overrides):
    """Writes a model and its tokenizer, and returns the folder. Overrides are keys of config.json; None drops one."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {key: value for key, value in (CONFIG | config_overrides).items() if value is not None}
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": [EOS, END_OF_TURN]})
    save_file(tiny_tensors(config, seed), folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder)
    return folder


def of_family(model_type, **overrides):
    """Overrides for `write_tiny_llama` that give a still smaller model of a family."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    names = {"architectures": [f"{model_type.capitalize()}ForCausalLM"], "model_type": model_type}
    return sizes | names | {"pad_token_id": EOS} | overrides


def tiny_tensors(config, seed=0):
    """Attention is sharp and outweighs the embedding, so each greedy token depends on the whole context."""
    random = np.random.RandomState(seed)  # unlike default_rng's, its stream is the same in every NumPy
    vocab, hidden, inner = config["vocab_size"], config["hidden_size"], config["intermediate_size"]
    heads, family = config["num_attention_heads"], config.get("model_type")
    dim = config.get("head_dim", 128 if family == "qwen3" else hidden // heads)
    q, kv = heads * dim, config.get("num_key_value_heads", heads) * dim

    def matrix(outputs, inputs, gain):
        return random.standard_normal((outputs, inputs)) * gain / np.sqrt(inputs)

    # Greedy output is words and ASCII: special tokens, other bytes and ids past the tokenizer's get small logits.
    ids = np.arange(vocab)
    byte = ids - len(SPECIAL_TOKENS)
    loudness = np.where((ids < TOKENIZER_SIZE) & ((byte >= 256) | ((byte >= 32) & (byte < 127))), 1, 0.25)[:, None]
    tensors = {"model.embed_tokens.weight": matrix(vocab, hidden, 3) * loudness}
    if not config.get("tie_word_embeddings"):
        tensors["lm_head.weight"] = matrix(vocab, hidden, 3) * loudness
    tensors["model.norm.weight"] = random.uniform(0.5, 1.5, hidden)
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{at}.{norm}.weight"] = random.uniform(0.5, 1.5, hidden)
        for name, outputs, inputs, gain in (
            ("self_attn.q_proj", q, hidden, 1.5),
            ("self_attn.k_proj", kv, hidden, 1.5),
            ("self_attn.v_proj", kv, hidden, 1),
            ("self_attn.o_proj", hidden, q, 0.5),
            ("mlp.gate_proj", inner, hidden, 1),
            ("mlp.up_proj", inner, hidden, 1),
            ("mlp.down_proj", hidden, inner, 1),
        ):
            tensors[f"{at}.{name}.weight"] = matrix(outputs, inputs, gain)
            always = family == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj"))
            if always or config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                tensors[f"{at}.{name}.bias"] = random.standard_normal(outputs) * 0.1
        if family == "qwen3":
            tensors |= {f"{at}.self_attn.{part}_norm.weight": random.uniform(0.5, 2.5, dim) for part in "qk"}
        if family == "phi3":
            for module, whole, parts in (("self_attn", "qkv", "qkv"), ("mlp", "gate_up", ("gate", "up"))):
                stacked = [tensors.pop(f"{at}.{module}.{part}_proj.weight") for part in parts]
                tensors[f"{at}.{module}.{whole}_proj.weight"] = np.concatenate(stacked)
    dtype = config.get("dtype", config.get("torch_dtype", "float32"))
    return {name: x.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype) for name, x in tensors.items()}


def shard(folder, count=3):
    """Splits the weights among files, parting tensors that are loaded together. Returns the files' names."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    weight_map = {name: files[index % count] for index, name in enumerate(sorted(tensors))}
    for file in files:
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    return files


def write_tokenizer(folder, *, sentencepiece=False, chat_template=CHAT_TEMPLATE):
    """A byte-level tokenizer like Llama 3's, or one with byte fallback like Llama 2's. Both add a BOS."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _sentencepiece_tokenizer() if sentencepiece else _byte_level_tokenizer()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", config | {"chat_template": chat_template})
    return folder


def declare_tokenizer(folder, model_type, declared, sentencepiece):
    """A tokenizer beside a family's config.json, with the class that its published checkpoints declare."""
    folder = write_tokenizer(folder, sentencepiece=sentencepiece)
    write_json(folder / "config.json", CONFIG | of_family(model_type))
    settings = json.loads((folder / "tokenizer_config.json").read_bytes()) | {"tokenizer_class": declared}
    write_json(folder / "tokenizer_config.json", settings)
    if not sentencepiece:  # as in the published ones, the file splits words in a way of its own
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        steps = [
            pre_tokenizers.Split(" ", "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.save(str(folder / "tokenizer.json"))
    if model_type.startswith("qwen"):  # they have no BOS
        write_json(folder / "tokenizer_config.json", settings | {"bos_token": None})
        write_json(
            folder / "tokenizer.json", json.loads((folder / "tokenizer.json").read_bytes()) | {"post_processor": None}
        )
    return folder


def write_json(path, value):
    Path(path).write_text(json.dumps(value, indent=2) + "\n")


def _byte_level_tokenizer():
    # Printable bytes stand for themselves, and the others for the characters from U+0100 on, in order.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (char for char in alphabet if ord(char) >= 256)
    byte = [chr(value) if chr(value) in alphabet else next(stand_ins) for value in range(256)]
    # As in real vocabularies, some tokens end or start inside a character.
    split = [b" \xe2", b"\x82\xac", b"\xf0\x9f", b"\xa5\xe6"]
    words = ["".join(byte[value] for value in word) for word in split + [f" {w}".encode() for w in WORDS.split()]]
    tokenizer = Tokenizer(_bpe(byte, words))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece_tokenizer():
    alphabet = [f"<0x{value:02X}>" for value in range(256)] + list("▁abcdefghijklmnopqrstuvwxyz.,é\ufffd")
    tokenizer = Tokenizer(_bpe(alphabet, [f"▁{word}" for word in ["▁", *WORDS.split()]], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def _bpe(alphabet, words, **options):
    """Merges each word from left to right, until the vocabulary is full."""
    prefixes = dict.fromkeys(word[:end] for word in words for end in range(2, len(word) + 1))
    merged = list(prefixes)[: TOKENIZER_SIZE - len(SPECIAL_TOKENS) - len(alphabet)]
    vocab = {token: index for index, token in enumerate(SPECIAL_TOKENS + alphabet + merged)}
    return models.BPE(vocab, [(token[:-1], token[-1]) for token in merged], **options)
