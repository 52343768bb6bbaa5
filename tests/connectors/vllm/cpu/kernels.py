"""Plain PyTorch in the place of vLLM's compiled CPU kernels, under their names.

$SHIM_ORDER is how attention orders a block: `packed` as the GPU back ends do, `split`, or `columns`,
which the connector does not know.
"""

import os

import torch
from torch.nn import functional

STAND_INS = {}


def stand_in(function):
    STAND_INS[function.__name__] = function
    return function


def _spans(slots, starts):
    """Each request's row in the batch, its slot, and where its tokens start and end."""
    starts = starts.tolist()
    return [(row, slot, starts[row], starts[row + 1]) for row, slot in enumerate(slots.tolist())]


# The runner's books


@stand_in
def prepare_prefill_inputs_cpu(inputs, following, slots, starts, tokens, prefill, computed):
    for _, slot, start, end in _spans(slots, starts):
        first = int(computed[slot])
        last = first + end - start
        if first < prefill[slot]:
            inputs[start:end] = tokens[slot, first:last]
            following[..., slot] = tokens[slot, last] if last < prefill[slot] else 0


@stand_in
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, slot, start, end in _spans(slots, starts):
        lengths[row] = int(computed[slot]) + end - start
        positions[start:end] = torch.arange(end - start) + int(computed[slot])


@stand_in
def prepare_mrope_positions_cpu(positions, of_prompts, shifts, slots, starts, prefill, computed):
    axes = len(positions)
    for _, slot, start, end in _spans(slots, starts):
        places = torch.arange(end - start) + int(computed[slot])
        in_prompt = computed[slot] < prefill[slot]
        positions[:, start:end] = (
            of_prompts[slot * axes :][:axes, places] if in_prompt else places + shifts[slot]
        )


@stand_in
def combine_sampled_and_draft_tokens_cpu(inputs, slots, last_sampled, starts, lengths, prefill, *_):
    for row, slot, _start, end in _spans(slots, starts):
        if lengths[row] > prefill[slot]:
            inputs[end - 1] = last_sampled[slot, 0]
    return starts[1 : len(slots) + 1].long() - 1


@stand_in
def post_update_cpu(slots, computed, last_sampled, bins, sampled, counts, rejected, starts, tokens, totals):
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : int(counts[row])].tolist():
            last_sampled[slot] = tokens[slot, int(totals[slot])] = token
            totals[slot] += 1
            if bins is not None:
                bins[slot, token] += 1
        computed[slot] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]


@stand_in
def gather_block_table_cpu(tables, gathered, slots, counts, _):
    for row, slot in enumerate(slots.tolist()):
        gathered[row, : int(counts[slot])] = tables[slot, : int(counts[slot])]


@stand_in
def compute_slot_mapping_cpu(tables, mapping, slots, starts, positions, block, enabled, padding):
    mapping.fill_(padding)
    for _, slot, start, end in _spans(slots, starts) if enabled else ():
        own = positions[start:end]
        mapping[start:end] = tables[slot, own // block] * block + own % block


@stand_in
def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, tokens):
    following = torch.zeros(count, dtype=torch.int64)
    for _, slot, start, end in _spans(slots, starts):
        following[start:end] = tokens[slot, int(computed[slot]) + 1 :][: end - start]
    return following


@stand_in
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    """As in vLLM, the noise depends on only the seed and the position."""
    logits = logits.clone()
    for row, slot in enumerate(slots.tolist()):
        if temperatures[slot]:
            chance = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))))
            noise = -torch.empty(logits.shape[1]).exponential_(generator=chance).log()
            logits[row] = logits[row] / (temperatures[slot] if apply_temperature else 1) + noise
    return logits.argmax(-1)


# Attention


def _ordered(keys, values):
    """Both as [blocks, heads, block, head], wherever this order puts them."""
    order, (_, _, block, size) = os.environ.get("SHIM_ORDER", "packed"), keys.shape
    if order == "packed":
        return keys.as_strided((*keys.shape[:3], 2 * size), (*keys.stride()[:2], 2 * size, 1)).chunk(2, -1)
    return keys.as_strided(keys.shape, (*keys.stride()[:2], 1, block)) if order == "columns" else keys, values


@stand_in
def cpu_attn_get_scheduler_metadata(**_):
    return None


@stand_in
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, mapping, _isa, **_):
    rows, block = (mapping >= 0).nonzero()[:, 0], key_cache.shape[2]
    for new, cache in zip((keys, values), _ordered(key_cache, value_cache), strict=True):
        cache[mapping[rows] // block, :, mapping[rows] % block] = new[rows]


@stand_in
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, sliding_window, **_
):
    caches, block = _ordered(key_cache, value_cache), key_cache.shape[2]
    for row, length, start, end in _spans(seq_lens, query_start_loc):
        window = sliding_window if sliding_window > 0 else length
        first = max(0, length - (end - start) - window + 1)
        ids = block_table[row, : -(-length // block)].long()
        keys, values = (cache[ids].transpose(0, 1).flatten(1, 2)[None, :, first:length] for cache in caches)
        behind = torch.arange(length - (end - start), length)[:, None] - torch.arange(first, length)
        attended = functional.scaled_dot_product_attention(
            query[None, start:end].transpose(1, 2),
            keys,
            values,
            (behind >= 0) & (behind < window),
            scale=scale,
            enable_gqa=True,
        )
        output[start:end] = attended[0].transpose(0, 1).reshape(output[start:end].shape)


@stand_in
def mla_decode_kvcache_cpu(output, query, cache, scale, block_tables, lengths):
    for row, length in enumerate(lengths.tolist()):
        latents = cache[block_tables[row, : -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]
        output[row] = torch.softmax(query[row] @ latents.T * scale, -1) @ latents[:, : output.shape[-1]]


# Recurrent layers


def _for_each_head(grouped, heads):
    return grouped.float().repeat_interleave(heads // grouped.shape[1], 1)


@stand_in
def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, *_):
    slots = slots.flatten().long()
    window = torch.cat([states[slots], x[..., None].to(states.dtype)], -1)
    states[slots] = window[..., 1:]
    y = (window.float() * weight).sum(-1) + (0 if bias is None else bias)
    return (functional.silu(y) if activation else y).to(x.dtype)


@stand_in
def mamba_chunk_scan_fwd_cpu(
    output, states, x, steps, decay, into, out_of, skip, gate, starts, by_chunk=None, *_
):
    assert gate is None and by_chunk is None
    into, out_of = _for_each_head(into, x.shape[1]), _for_each_head(out_of, x.shape[1])
    for row, _, start, end in _spans(starts[1:], starts):
        for t in range(start, end):
            added = (steps[t, :, None] * x[t])[..., None] * into[t, :, None]
            states[row] = states[row] * (steps[t] * decay).exp()[:, None, None] + added
            output[t] = (states[row] * out_of[t, :, None]).sum(-1) + skip.view(len(decay), -1) * x[t]


@stand_in
def selective_state_update_cpu(
    states,
    x,
    steps,
    decay,
    into,
    out_of,
    skip,
    gate,
    bias,
    softplus,
    sources,
    targets,
    _null,
    output,
    accepted,
    _,
):
    assert gate is None and accepted is None
    into, out_of = _for_each_head(into, x.shape[1]), _for_each_head(out_of, x.shape[1])
    steps = functional.softplus(steps.float() + bias) if softplus else steps.float() + bias
    kept = states[sources.flatten().long()] * (steps[..., None] * decay).exp()
    state = kept + (steps * x)[..., None] * into[:, :, None]
    states[(sources if targets is None else targets).flatten().long()] = state.to(states.dtype)
    output.copy_((state * out_of[:, :, None]).sum(-1) + skip * x)


@stand_in
def fused_gdn_gating_cpu(A_log, a, b, dt_bias):
    return (-A_log.float().exp() * functional.softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


@stand_in
def chunk_gated_delta_rule_cpu(
    query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_
):
    query, key = (
        _for_each_head(functional.normalize(x[0].float(), dim=-1), value.shape[2]) for x in (query, key)
    )
    query, kept, output = (
        query * query.shape[-1] ** -0.5,
        g[0].exp()[..., None, None],
        torch.empty_like(value),
    )
    for _row, slot, start, end in _spans(initial_state_indices, cu_seqlens):
        state = initial_state[slot].float()
        for t in range(start, end):
            state = state * kept[t]
            correction = (value[0, t] - (state * key[t, ..., None]).sum(1)) * beta[0, t, :, None]
            state = state + key[t, ..., None] * correction[:, None]
            output[0, t] = (state * query[t, ..., None]).sum(1)
        initial_state[slot] = state
    return output, None


@stand_in
def fused_sigmoid_gating_delta_rule_update_cpu(
    A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **_
):
    gates = fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    output, _ = chunk_gated_delta_rule_cpu(
        q, k, v, *gates, initial_state_source, cu_seqlens, initial_state_indices
    )
    return output.transpose(0, 1)


@stand_in
def fused_sigmoid_gating_delta_rule_update_spec_cpu(
    A_log,
    dt_bias,
    q,
    k,
    v,
    a,
    b,
    initial_state_source,
    spec_state_indices,
    num_accepted_tokens,
    cu_seqlens,
    **_,
):
    """Goes on from the slot of the last accepted token, and leaves the state after token n in slot n."""
    states, output = initial_state_source, torch.empty_like(v)
    for row, accepted, start, end in _spans(num_accepted_tokens, cu_seqlens):
        slots = spec_state_indices[row]
        state = states[slots[accepted - 1]][None].clone()
        for t in range(start, end):
            tokens = *(x[None, t : t + 1] for x in (q, k, v)), a[t : t + 1], b[t : t + 1]
            output[t] = fused_sigmoid_gating_delta_rule_update_cpu(
                A_log, dt_bias, *tokens, state, torch.tensor([0]), torch.tensor([0, 1])
            )[0, 0]
            states[slots[t - start]] = state[0]
    return output
