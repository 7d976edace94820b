"""Small random Transformers models, each with example inputs."""

import torch
import transformers

WIDE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 50}
TEXT = {**WIDE, "vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
TWO_STACKS = {
    **{
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 40))
    },
    **{"d_model": 32, "vocab_size": 99, "pad_token_id": 0, "use_cache": False},
}
PATCHES = {**WIDE, "image_size": 48, "patch_size": 8}
WAVES = {
    **WIDE,
    "conv_dim": (20, 20),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}


def tokens():
    mask = torch.ones(2, 19, dtype=torch.int64)
    mask[0, 12:] = 0
    return {"input_ids": torch.randint(3, 99, (2, 19)), "attention_mask": mask}


def translation():
    return {**tokens(), "decoder_input_ids": torch.randint(3, 99, (2, 7))}


def images():
    return {"pixel_values": torch.randn(2, 3, 48, 48)}


def waves():
    return {"input_values": torch.randn(2, 500)}


# For each model type, its configuration and its inputs.
ARCHITECTURES = {
    "albert": ({**TEXT, "embedding_size": 16}, tokens),
    "roberta": (TEXT, tokens),
    "distilbert": ({"vocab_size": 99, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 50}, tokens),
    "deberta-v2": ({**TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}, tokens),
    "mpnet": (TEXT, tokens),
    "modernbert": ({**TEXT, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}, tokens),
    "convbert": ({**TEXT, "embedding_size": 32}, tokens),
    "gpt2": ({"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4, "use_cache": False}, tokens),
    "gpt_neox": ({**TEXT, "use_cache": False}, tokens),
    "opt": ({**TEXT, "ffn_dim": 50, "word_embed_proj_dim": 32, "use_cache": False}, tokens),
    "bloom": ({"vocab_size": 99, "hidden_size": 32, "n_layer": 2, "n_head": 4, "use_cache": False}, tokens),
    "falcon": ({**TEXT, "use_cache": False}, tokens),
    "mistral": ({**DECODER, "sliding_window": 5}, tokens),
    "qwen3": (DECODER, tokens),
    "gemma2": (DECODER, tokens),
    "phi3": (DECODER, tokens),
    "mamba": ({**TEXT, "state_size": 4, "use_cache": False}, tokens),
    "t5": ({"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 50, "num_layers": 1, "use_cache": False}, translation),
    "bart": (TWO_STACKS, translation),
    "dinov2": ({**PATCHES, "image_size": 32}, images),
    "beit": ({**PATCHES, "use_relative_position_bias": True}, images),
    "swin": ({"image_size": 48, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}, images),
    "convnextv2": ({"num_stages": 2, "hidden_sizes": [20, 24], "depths": [1, 2]}, images),
    "regnet": ({"embedding_size": 8, "hidden_sizes": [16, 24], "depths": [1, 1], "groups_width": 8}, images),
    "efficientnet": (
        {"width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320, "initializer_range": 0.3},
        images,
    ),
    "mobilevit": (
        {"hidden_sizes": [16, 16, 16], "neck_hidden_sizes": [8] * 6 + [16], "initializer_range": 0.2},
        images,
    ),
    "segformer": ({"hidden_sizes": [8, 16, 20, 32], "depths": [1] * 4}, images),
    "poolformer": ({"hidden_sizes": [8, 16, 20, 32], "depths": [1] * 4}, images),
    "bit": ({"embedding_size": 8, "hidden_sizes": [32, 64], "depths": [1, 1], "num_groups": 2}, images),
    "clip": ({"text_config": TEXT, "vision_config": PATCHES, "projection_dim": 16}, lambda: tokens() | images()),
    "wav2vec2": (WAVES, waves),
    "wavlm": (WAVES, waves),
    "wav2vec2-conformer": (WAVES, waves),
    "whisper": (
        {**TWO_STACKS, "num_mel_bins": 20, "max_source_positions": 25},
        lambda: {"input_features": torch.randn(2, 20, 50), "decoder_input_ids": torch.randint(99, (2, 7))},
    ),
    "audio-spectrogram-transformer": (
        {**WIDE, "max_length": 40, "num_mel_bins": 30},
        lambda: {"input_values": torch.randn(2, 40, 30)},
    ),
}


def build(name):
    settings, inputs = ARCHITECTURES[name]
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings)).eval(), inputs()
