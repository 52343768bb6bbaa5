"""Plain PyTorch in the place of SGLang's compiled kernels, under their names.

The copies between device and host go by addresses and strides, as the real ones do. So they share no idea of
a layout with the connector.
"""

import ctypes
import itertools

import torch
from torch.nn import functional

STAND_INS = {}
_CHUNK = 64


def stand_in(function):
    STAND_INS[function.__name__] = function
    return function


# Between the device's pool and the host's


def _rows(source, source_step, target, target_step, src_indices, dst_indices, item_size, **_):
    for a, b in zip(src_indices.tolist(), dst_indices.tolist(), strict=True):
        ctypes.memmove(target + b * target_step, source + a * source_step, item_size)


@stand_in
def transfer_kv_per_layer_mla_pf_lf(src, dst, layer_id, src_layout_dim, **rows):
    size = rows["item_size"]
    _rows(src.data_ptr() + layer_id * size, src_layout_dim, dst.data_ptr(), size, **rows)


@stand_in
def transfer_kv_all_layer_mla_lf_pf(src_layers, dst, dst_layout_dim, **rows):
    size = rows["item_size"]
    for layer, address in enumerate(src_layers.tolist()):
        _rows(address, size, dst.data_ptr() + layer * size, dst_layout_dim, **rows)


@stand_in
def transfer_kv_per_layer_pf_lf(src_k, dst_k, src_v, dst_v, **rows):
    transfer_kv_per_layer_mla_pf_lf(src_k, dst_k, **rows)
    transfer_kv_per_layer_mla_pf_lf(src_v, dst_v, **rows)


@stand_in
def transfer_kv_all_layer_lf_pf(src_k_layers, dst_k, src_v_layers, dst_v, **rows):
    transfer_kv_all_layer_mla_lf_pf(src_k_layers, dst_k, **rows)
    transfer_kv_all_layer_mla_lf_pf(src_v_layers, dst_v, **rows)


@stand_in
def transfer_kv_mamba_lf_pf(src_ptrs, **rows):
    transfer_kv_all_layer_mla_lf_pf(src_ptrs, **rows)


STAND_INS["transfer_kv_mamba_pf_lf"] = transfer_kv_per_layer_mla_pf_lf


@stand_in
def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


@stand_in
def transfer_kv_per_layer_direct_pf_lf(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for source, target in zip(src_ptrs, dst_ptrs, strict=True):
        target[dst_indices] = source[src_indices // page_size, layer_id, src_indices % page_size]


@stand_in
def transfer_kv_all_layer_direct_lf_pf(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    places = itertools.product(dst_ptrs, range(len(src_ptrs) // len(dst_ptrs)))
    for source, (target, layer) in zip(src_ptrs, places, strict=True):
        target[dst_indices // page_size, layer, dst_indices % page_size] = source[src_indices]


def _heads_of_pages(host, layer, indices, item_size, page_size, head_num, layout_dim):
    """For each token and head, its address in the layout page_head."""
    head_bytes, head_step = item_size // head_num, layout_dim // head_num
    for page, row in (divmod(index, page_size) for index in indices.tolist()):
        for head in range(head_num):
            place = (page * head_num + head) * page_size + row
            yield host.data_ptr() + place * head_step + layer * head_bytes


def _heads_of_rows(address, indices, item_size, head_num):
    for index, head in itertools.product(indices.tolist(), range(head_num)):
        yield address + index * item_size + head * item_size // head_num


@stand_in
def transfer_kv_per_layer_ph_lf(src_indices, dst_indices, layer_id, item_size, page_size, head_num, **at):
    for part in "kv":
        sizes = item_size, page_size, head_num, at["src_layout_dim"]
        sources = _heads_of_pages(at[f"src_{part}"], layer_id, src_indices, *sizes)
        targets = _heads_of_rows(at[f"dst_{part}"].data_ptr(), dst_indices, item_size, head_num)
        for source, target in zip(sources, targets, strict=True):
            ctypes.memmove(target, source, item_size // head_num)


@stand_in
def transfer_kv_all_layer_lf_ph(src_indices, dst_indices, item_size, page_size, head_num, **at):
    for part in "kv":
        for layer, address in enumerate(at[f"src_{part}_layers"].tolist()):
            sizes = item_size, page_size, head_num, at["dst_layout_dim"]
            sources = _heads_of_rows(address, src_indices, item_size, head_num)
            targets = _heads_of_pages(at[f"dst_{part}"], layer, dst_indices, *sizes)
            for source, target in zip(sources, targets, strict=True):
                ctypes.memmove(target, source, item_size // head_num)


# Qwen3.5


@stand_in
def fused_sigmoid_mul_cpu(x, gate):
    x *= gate.reshape(x.shape).sigmoid()


def _normed(x, weight, eps):
    return (functional.rms_norm(x.float(), weight.shape, eps=eps) * (1 + weight.float())).to(x.dtype)


@stand_in
def fused_qk_gemma_rmsnorm_cpu(q, k, q_weight, k_weight, eps, head_dim):
    return _normed(q.reshape(-1, head_dim), q_weight, eps), _normed(k.reshape(-1, head_dim), k_weight, eps)


@stand_in
def fused_qk_gemma_rmsnorm_with_gate_cpu(q_and_gate, k, q_weight, k_weight, eps, head_dim, _heads):
    q, gate = q_and_gate.reshape(-1, 2, head_dim).unbind(1)
    return *fused_qk_gemma_rmsnorm_cpu(q, k, q_weight, k_weight, eps, head_dim), gate.contiguous()


@stand_in
def fused_qkvzba_split_reshape_cat_contiguous_cpu(qkvz, ba, _k_heads, v_heads, _k_size, v_size):
    qkv, z = qkvz.tensor_split([-v_heads * v_size], -1)
    return qkv.contiguous(), z.reshape(-1, v_heads, v_size), *ba.chunk(2, -1)


def _convolve(x, state, weight, bias):
    window = torch.cat([state.to(x.dtype), x], -1)
    state.copy_(window[:, -state.shape[-1] :])
    return functional.silu(functional.conv1d(window, weight[:, None], bias, groups=len(weight)))


@stand_in
def causal_conv1d_fn_cpu(
    x, weight, bias, conv_states, has_initial_state, cache_indices, query_start_loc, **_
):
    conv_states[cache_indices[~has_initial_state]] = 0
    pieces = zip(x.tensor_split(query_start_loc[1:-1].tolist(), -1), cache_indices, strict=True)
    return torch.cat([_convolve(piece, conv_states[slot], weight, bias) for piece, slot in pieces], -1)


@stand_in
def causal_conv1d_update_cpu(x, states, weight, bias, _activation, conv_state_indices):
    rows = zip(x, conv_state_indices, strict=True)
    return torch.stack([_convolve(row[:, None], states[slot], weight, bias)[:, 0] for row, slot in rows])


@stand_in
def fused_gdn_gating_cpu(A_log, a, b, dt_bias):
    return (-A_log.exp() * functional.softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


@stand_in
def chunk_gated_delta_rule_cpu(q, k, v, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    """Also returns the state before each chunk, from which SGLang takes its checkpoints."""
    q, k = (
        functional.normalize(each[0].float(), dim=-1).repeat_interleave(v.shape[2] // each.shape[2], 1)
        for each in (q, k)
    )
    output, before_chunks = torch.empty_like(v), []
    for slot, (start, end) in zip(
        initial_state_indices, itertools.pairwise(cu_seqlens.tolist()), strict=True
    ):
        state = initial_state[slot].float()
        for at in range(start, end):
            if (at - start) % _CHUNK == 0:
                before_chunks.append(state.clone())
            state = state * g[0, at].exp()[:, None, None]
            error = (v[0, at] - torch.einsum("hvk,hk->hv", state, k[at])) * beta[0, at, :, None]
            state = state + error[..., None] * k[at, :, None]
            output[0, at] = torch.einsum("hvk,hk->hv", state, q[at]) * q.shape[-1] ** -0.5
        initial_state[slot] = state
    return output, None, torch.stack(before_chunks)[None]


@stand_in
def fused_sigmoid_gating_delta_rule_update_cpu(A_log, dt_bias, a, b, initial_state_source, **others):
    g, beta = fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    return chunk_gated_delta_rule_cpu(g=g, beta=beta, initial_state=initial_state_source, **others)[0]


@stand_in
def track_mamba_states_all_layers(conv, ssm, slots, mask, targets, count, **_):
    for states in (conv, ssm):
        states[:, targets[:count][mask[:count]]] = states[:, slots[:count][mask[:count]]]


@stand_in
def track_mamba_states_if_needed(conv, ssm, *arguments, **_):
    track_mamba_states_all_layers(conv[None], ssm[None], *arguments)
