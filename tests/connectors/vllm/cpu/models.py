"""Real architectures with seeded weights, saved by the transformers that vLLM has."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

_COMMON = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
_OWN = {
    "llama": {},
    "wide-llama": {
        "model_type": "llama",
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "gemma3_text": {
        "head_dim": 32,
        "sliding_window": 100,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "tie_word_embeddings": True,
    },
    "gemma4_text": {
        "head_dim": 32,
        "global_head_dim": 64,
        "sliding_window": 100,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 0,
        "tie_word_embeddings": True,
    },
    "llama4_text": {  # With no experts.
        "head_dim": 32,
        "attention_chunk_size": 256,
        "interleave_moe_layer_step": 5,
        "intermediate_size_mlp": 256,
    },
    "deepseek_v3": {  # With no experts, and the one size of latent that every MLA back end has.
        "num_hidden_layers": 2,
        "first_k_dense_replace": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 64,
        "initializer_range": 0.05,
    },
    "hrm_text": {"head_dim": 32, "num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 1},
    "qwen3_5_text": {
        "head_dim": 64,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "mtp_num_hidden_layers": 1,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 256,
        "position_embedding_type": "nope",
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_state": 32,
        "mamba_n_groups": 1,
        "mamba_chunk_size": 64,
    },
}


_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def _letters(more=(), **options):
    """A token for each letter, so that any reply is read back as the tokens that were generated."""
    special = ["<end>", "<system>", "<user>", "<assistant>", "<image>", *more]
    letters = [*map(chr, range(32, 127)), *map(chr, range(0x4E00, 0x5000))]
    vocabulary = {token: number for number, token in enumerate([*special, *letters][:512])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_tokens(special)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **options)


def save_model(kind, folder, seed=0, tokenizer=None, **changes):
    tokens = transformers.AutoTokenizer.from_pretrained(tokenizer) if tokenizer else _letters()
    tokens.save_pretrained(folder)
    settings = _COMMON | _OWN[kind] | {"vocab_size": len(tokens)} | changes
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**{"model_type": kind} | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # A state that decays fast would hardly be missed if it were lost.
            parameter.data.fill_(-4.0)
        elif name.endswith("embed_tokens.weight") and settings["tie_word_embeddings"]:
            parameter.data /= 20  # Or it would only ever repeat its last token.
    model.save_pretrained(folder)
    if kind == "qwen3_5_text":
        _add_mtp_head(folder)


def _add_mtp_head(folder):
    weights, width = load_file(file := Path(folder, "model.safetensors")), _COMMON["hidden_size"]
    head = {f"mtp.layers.0.{n.partition('layers.3.')[2]}": t for n, t in weights.items() if "layers.3." in n}
    head |= {
        f"mtp.{n}.weight": torch.zeros(width) for n in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    head["mtp.fc.weight"] = torch.randn(width, 2 * width) / 10
    save_file({name: tensor.clone() for name, tensor in (weights | head).items()}, file)


def _rename_vision_tower(folder):
    """vLLM wants the names that published checkpoints have."""
    weights = Path(folder, "model.safetensors")
    renamed = {
        n.replace("vision_tower.", "vision_tower.vision_model."): t.clone()
        for n, t in load_file(weights).items()
    }
    save_file(renamed, weights)


def save_vision_model(folder):
    """A LLaVA, in whose prompts the token 4 stands for an image and becomes 16 tokens."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=32, patch_size=8, hidden_act="relu", **sizes),
        text_config=transformers.LlamaConfig(**_COMMON),
        image_token_index=4,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    _rename_vision_tower(folder)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    transformers.LlavaProcessor(
        images, _letters(), 8, "default", num_additional_image_tokens=1
    ).save_pretrained(folder)


def save_qwen_with_vision(kind, folder):
    """In its prompts `<|image_pad|>` stands for an image, and becomes a token for each 28 by 28 pixels."""
    marks = {f"{name}_token_id": f"<|{name}|>" for name in ("vision_start", "vision_end")}
    marks |= {f"{name}_token_id": f"<|{name}_pad|>" for name in ("image", "video")}
    tokens, rope = _letters(marks.values(), pad_token="<end>"), {"rope_type": "default", "rope_theta": 1e4}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "patch_size": 14}
    vision |= {"out_hidden_size": _COMMON["hidden_size"], "initializer_range": 0.1}
    if kind == "qwen3_5":
        rope |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
        text = _OWN["qwen3_5_text"] | {"full_attention_interval": 4}
        vision["deepstack_visual_indexes"] = []
        processor, videos = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor()
    else:
        rope["mrope_section"], text = [4, 6, 6], {}
        processor, videos = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor()
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=_COMMON | text | {"rope_parameters": rope},
        vision_config=vision,
        **{name: tokens.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor(transformers.Qwen2VLImageProcessor(), tokens, videos).save_pretrained(folder)


def save_gemma3_with_vision(folder):
    """In its prompts the token 1 stands for an image, and becomes 16 tokens and their frame."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        vision_config=transformers.SiglipVisionConfig(
            image_size=32, patch_size=8, hidden_act="relu", vision_use_head=False, **sizes
        ),
        text_config=transformers.Gemma3TextConfig(**_COMMON | _OWN["gemma3_text"]),
        mm_tokens_per_image=16,
        boi_token_index=1,
        eoi_token_index=2,
        image_token_index=4,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.get_input_embeddings().weight.data /= 20
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()  # It starts as zeros.
    model.save_pretrained(folder)
    _rename_vision_tower(folder)
    frame = {"boi_token": "<system>", "eoi_token": "<user>", "image_token": "<image>"}
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    tokens = _letters(["\n", "\n\n", "\n\n\n", "\n\n\n\n"], extra_special_tokens=frame)
    transformers.Gemma3Processor(images, tokens, image_seq_length=16).save_pretrained(folder)


def save_adapter(folder, seed, targets=("v_proj",)):
    """For the llama."""
    Path(folder).mkdir(exist_ok=True)
    torch.manual_seed(seed)
    weights = {}
    for target in targets:
        layer = f"base_model.model.model.layers.0.self_attn.{target}"
        weights[f"{layer}.lora_A.weight"] = torch.randn(8, 128)
        weights[f"{layer}.lora_B.weight"] = torch.randn(128 if target == "q_proj" else 64, 8) / 10
    save_file(weights, Path(folder, "adapter_model.safetensors"))
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))
