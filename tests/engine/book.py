"""Every sampler in float64 NumPy, a request at a time, with sorts and loops where the product has none."""

import math
from collections import Counter

import numpy as np
from scipy import special

from jaxserve.watermark import is_green
from tests.checkpoints import END_OF_TURN, EOS, TOKENIZER_SIZE
from tests.models.dense import dense_logits


def distributions(folder, prompt, output, params):
    """The logprobs that each token of `output` was drawn from. XTC's chance must be 0 or 1."""
    mu = 2 * params.mirostat_tau
    for step, raw in enumerate(dense_logits(folder, prompt + output)[len(prompt) - 1 :][: max(len(output), 1)]):
        logits = constrained(raw, prompt, output[:step], params)
        logprobs = special.log_softmax(filtered(logits, output[:step], params) if params.temperature else logits)
        if params.mirostat_mode:
            surprises = -logprobs / math.log(2)
            logprobs = special.log_softmax(keep(logprobs, surprises <= max(mu, surprises.min())))
            mu -= params.mirostat_eta * (surprises[output[step]] - params.mirostat_tau) if output else 0
        yield logprobs


def constrained(logits, prompt, output, params):
    logits, text = logits.copy(), prompt + output
    logits[TOKENIZER_SIZE:] = -np.inf
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if params.watermark:
        key, last = np.array([[params.watermark_key], [text[-1]]], np.uint32)
        ids = np.arange(len(logits), dtype=np.uint32)
        logits += params.watermark_delta * is_green(key, np.float32(params.watermark_gamma), last, ids)
    for token, length in repeat_lengths(text, params).items():
        if length >= params.dry_allowed_length:
            logits[token] -= params.dry_multiplier * params.dry_base ** (length - params.dry_allowed_length)
    for token in set(text):
        logits[token] *= 1 / params.repetition_penalty if logits[token] > 0 else params.repetition_penalty
    for token, count in Counter(output if params.penalty_mode == "output" else text).items():
        share = count / len(text) if params.penalty_mode == "relative" else count
        logits[token] -= share * params.frequency_penalty + params.presence_penalty

    size = params.no_repeat_ngram_size
    ngrams = [text[start : start + size] for start in range(len(text) - size + 1)] if size else []
    for *start, last in (*ngrams, *(params.bad_words_ids or ())):
        if not start or text[-len(start) :] == start:
            logits[last] = -np.inf
    if len(output) < params.min_tokens:
        logits[[*params.stop_token_ids, *([] if params.ignore_eos else [EOS, END_OF_TURN])]] = -np.inf
    if params.allowed_token_ids:
        logits = keep(logits, np.isin(np.arange(len(logits)), params.allowed_token_ids))

    processors = params.logits_processors or {}
    if "favour_successor" in processors:
        logits[text[-1] + 1] += processors["favour_successor"] * len(output)
    if "flatten" in processors:
        logits = np.clip(logits, -processors["flatten"], processors["flatten"]) + logits / 4
    return logits


def repeat_lengths(text, params):
    text, breakers, lengths = text[-params.dry_range :], params.dry_sequence_breaker_ids or (), Counter()
    earlier = [at for at, token in enumerate(text[:-1]) if token == text[-1]]
    for at in earlier[::-1][: params.dry_max_occurrences]:
        length = 0
        while length <= min(at, params.dry_max_ngram) and text[at - length] == text[-1 - length]:
            if text[at - length] in breakers:
                break
            length += 1
        if length:
            lengths[text[at + 1]] = max(lengths[text[at + 1]], length)
        if length >= params.dry_early_exit_match_len:
            break
    return lengths


def filtered(logits, output, params):
    if not params.temperature_last:
        logits = heated(logits, params)
    if params.nsigma:
        logits = keep(logits, logits >= logits.max() - params.nsigma * logits[np.isfinite(logits)].std(ddof=1))
    if not params.min_p_last:
        logits = above(logits, params.min_p * special.softmax(logits).max())
    if params.top_k > 0:
        logits = keep(logits, logits >= np.sort(logits)[-params.top_k])
    top_p = params.top_p
    for token in output:
        top_p = params.top_p if token == params.top_p_reset_id else max(top_p * params.top_p_decay, params.top_p_min)
    logits = up_to_mass(logits, -logits, top_p)
    logits = above(logits, params.top_a * special.softmax(logits).max() ** 2)
    logits = above(logits, params.min_p * special.softmax(logits).max())
    if params.tfs < 1:
        order = np.argsort(-logits)
        bends = np.abs(np.diff(special.softmax(logits)[order], 2))
        dropped = [False, *(np.cumsum(bends / bends.sum()) > params.tfs), True]
        logits = keep(logits, ~np.array(dropped)[order.argsort()])
    logits = above(logits, min(params.eta_cutoff, math.sqrt(params.eta_cutoff) * math.exp(-entropy(logits))))
    logits = above(logits, params.epsilon_cutoff)
    logits = up_to_mass(logits, np.abs(-special.log_softmax(logits) - entropy(logits)), params.typical_p)
    if factor := params.smoothing_factor:
        curve, below = params.smoothing_curve, np.nan_to_num(logits - logits.max(), neginf=0)
        logits = keep(-factor * (3 - curve) / 2 * below**2 + factor * (curve - 1) / 2 * below**3, np.isfinite(logits))
    if params.xtc_probability and (likely := special.softmax(logits) >= params.xtc_threshold).any():
        logits = keep(logits, logits <= logits[likely].min())
    if params.temperature_last:
        logits = heated(logits, params)
    if params.skew:
        with np.errstate(divide="ignore"):
            logits = np.log(np.diff(np.cumsum(special.softmax(logits)) ** math.exp(params.skew), prepend=0))
    return logits


def heated(logits, params):
    if not params.dynatemp_max:
        return logits / params.temperature
    evenness = entropy(logits) / math.log(max(np.isfinite(logits).sum(), 2))
    spread = params.dynatemp_max - params.dynatemp_min
    return logits / (params.dynatemp_min + spread * evenness**params.dynatemp_exponent)


def up_to_mass(logits, ranking, mass):
    if mass == 1:
        return logits
    order = np.argsort(ranking)
    count = 1 + (np.cumsum(special.softmax(logits)[order]) < mass).sum()
    return keep(logits, np.isin(np.arange(len(logits)), order[:count]))


def above(logits, share):
    return keep(logits, (special.softmax(logits) >= share) | (logits == logits.max()))


def entropy(logits):
    return special.entr(special.softmax(logits)).sum()


def keep(logits, wanted):
    return np.where(wanted, logits, -np.inf)
