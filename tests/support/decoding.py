"""What the decode kernels compute, in float64 on any device."""

import numpy as np
import torch

NAN = float("nan")


def normalised(x, weight, eps):
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.double()


def rotated(x, cos_sin, lengths):
    """A row whose position is outside the table is NaN."""
    inside = (lengths > 0) & (lengths <= len(cos_sin))
    angles = cos_sin.double()[torch.where(inside, lengths - 1, 0).long()]
    cos, sin = torch.where(inside[:, None], angles, NAN)[:, None].chunk(2, -1)
    first, second = x.double().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def rope_and_cache(qkv, cos_sin, k, v, table, lengths, q_weight=None, k_weight=None, eps=1e-6):
    """q, and copies of the two caches as the call leaves them."""
    pages, page_size, kv_heads, _ = k.shape
    q, new_k, new_v = qkv.double().split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if q_weight is not None:
        q, new_k = normalised(q, q_weight, eps), normalised(new_k, k_weight, eps)
    new_k, k, v = rotated(new_k, cos_sin, lengths), k.double().clone(), v.double().clone()
    for row, (length, entries) in enumerate(zip(lengths.tolist(), table.tolist(), strict=True)):
        entry, slot = divmod(length - 1, page_size)
        if 0 <= entry < len(entries) and 0 <= entries[entry] < pages:
            k[entries[entry], slot], v[entries[entry], slot] = new_k[row], new_v[row]
    return rotated(q, cos_sin, lengths), k, v


def attention(q, k, v, table, lengths, scale=None, of=lambda values: values):
    """`of=torch.abs` gives the size of the terms, which bounds the rounding of the weights."""
    (pages, page_size, kv_heads, size), out = k.shape, torch.zeros_like(q, dtype=torch.float64)
    for row, (length, entries) in enumerate(zip(lengths.tolist(), table.tolist(), strict=True)):
        if length <= 0:
            continue
        used = entries[: -(-length // page_size)]
        if len(used) * page_size < length or min(used) < 0 or max(used) >= pages:
            out[row] = NAN
            continue
        keys, values = (x[used].flatten(0, 1)[:length].double().transpose(0, 1) for x in (k, v))
        scores = q[row].double().view(kv_heads, -1, size) @ keys.mT
        weights = (scores * (size**-0.5 if scale is None else scale)).softmax(-1)
        out[row] = (weights @ of(values)).flatten(0, 1)
    return out


def philox(key, counter):
    """Philox4x32-10, on arrays of 32-bit words."""
    (k0, k1), (a, b, c, d) = key, (np.asarray(word, np.uint64) for word in counter)
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b = (second >> 32) ^ b ^ np.uint64(k0), second & 0xFFFFFFFF
        c, d = (first >> 32) ^ d ^ np.uint64(k1), first & 0xFFFFFFFF
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return np.stack([a, b, c, d], -1)


def noisy_scores(logits, temperatures, seeds, lengths):
    """The token that is drawn has its row's greatest score."""
    scores, width = logits.double().cpu().clone(), logits.shape[1]
    rows = zip(temperatures.tolist(), seeds.tolist(), lengths.tolist(), strict=True)
    for row, (temperature, seed, length) in enumerate(rows):
        if temperature > 0:
            key, quads = (seed % 2**32, (seed >> 32) % 2**32), np.arange(-(-width // 4))
            bits = philox(key, (quads, length % 2**32, 0, 0)).flatten()[:width]
            uniform = np.minimum((bits + 0.5) / 2**32, 1 - 2**-24)
            scores[row] -= temperature * torch.from_numpy(np.log(-np.log1p(-uniform)))
    return scores
