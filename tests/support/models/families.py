"""Every released family, shrunken and seeded, with a chat template of its own kind."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

from plait.demonstration.pieces import seeded_quietly, word_tokenizer
from tests.support.data.videos import save_video
from tests.support.tiny import WORDS


def _template(opening, image, video, closing, prompt):
    return (
        "{% for turn in messages %}" + opening + "{% for part in turn.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'video' %}" + video + "{% else %}"
        "{{ part.text }}{% endif %}{% endfor %}" + closing + "{% endfor %}"
        "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    )


def _chatml(image, video):
    opening, closing = "<|im_start|>{{ turn.role + '\\n' }}", "<|im_end|>{{ '\\n' }}"
    return _template(opening, image, video, closing, "<|im_start|>{{ 'assistant\\n' }}")


# As LLaVA's: a turn's images come first, then its videos, and then its text.
_SORTING = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' }}"
    "{% for part in turn.content if part.type == 'image' %}<image>{% endfor %}"
    "{% for part in turn.content if part.type == 'video' %}{{ video }}{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
_TOWER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
_SQUARE = {"height": 16, "width": 16}


def _tokenizer(*controls, **named):
    tokenizer = word_tokenizer(
        WORDS,
        ["<|pad|>", "<|im_end|>", "<|im_start|>", *controls, *named.values()],
        pad_token="<|pad|>",
        eos_token="<|im_end|>",
        extra_special_tokens=named,
    )
    return tokenizer, {**_TEXT, "vocab_size": len(tokenizer)}


def _qwen(name, vision, rope, video_size=(8 * 8, 32 * 24)):
    controls = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    tokenizer, text = _tokenizer(*controls)
    keys = (f"{each}_token_id" for each in ("vision_start", "vision_end", "image", "video"))
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [4, 2, 2] if rope else [2, 1, 1],
        **rope,
    }
    config = {
        # In a head norm of 8 numbers, the unmodified class's own bf16 gradient is off by a tenth.
        "text_config": text | ({"head_dim": 16} if rope else {}),
        "vision_config": {"depth": 4, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1, **vision},
        **dict(zip(keys, tokenizer.convert_tokens_to_ids(controls), strict=True)),
    }
    pictures = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=16 * 16, max_pixels=40 * 40)
    wrapped = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
    video = {
        "video_processor_type": "Qwen3VLVideoProcessor" if rope else "Qwen2VLVideoProcessor",
        "size": dict(zip(("shortest_edge", "longest_edge"), video_size, strict=True)),
        "patch_size": 4,
        "image_mean": pictures.image_mean,
        "image_std": pictures.image_std,
    }
    return name, config, tokenizer, pictures, _chatml(*wrapped), {}, video


def qwen2_vl():
    return _qwen("Qwen2VL", {"embed_dim": 24, "hidden_size": 32, "mlp_ratio": 2}, {})


def qwen2_5_vl():
    vision = {"hidden_size": 24, "intermediate_size": 40, "out_hidden_size": 32, "tokens_per_second": 2}
    return _qwen("Qwen2_5_VL", vision | {"window_size": 16, "fullatt_block_indexes": [1, 3]}, {})


def qwen3_vl():
    vision = {
        "hidden_size": 24,
        "intermediate_size": 40,
        "out_hidden_size": 32,
        "num_position_embeddings": 25,
    }
    vision["deepstack_visual_indexes"] = [0, 1, 3]
    return _qwen("Qwen3VL", vision, {"mrope_interleaved": True}, (16 * 16, 4 * 24 * 24))


def gemma3():
    named = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    tokenizer, text = _tokenizer(**named)
    kinds = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"]
    config = {
        "text_config": text
        | {"head_dim": 8, "query_pre_attn_scalar": 16, "sliding_window": 3, "layer_types": kinds},
        "vision_config": _TOWER | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()},
    }
    pictures = transformers.Gemma3ImageProcessorPil(size=_SQUARE)
    return (
        "Gemma3",
        config,
        tokenizer,
        pictures,
        _chatml("<start_of_image>", ""),
        {"image_seq_length": 4},
        None,
    )


def internvl():
    named = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
    }
    tokenizer, text = _tokenizer(**named, video_token="<video>")
    config = {
        "text_config": text | {"model_type": "qwen2"},
        "vision_config": _TOWER | {"attention_bias": True, "use_mean_pooling": False, "use_mask_token": True},
        "image_token_id": tokenizer.context_image_token_id,
        "image_seq_length": 4,
        "tie_word_embeddings": False,
    }
    pictures = transformers.GotOcr2ImageProcessorPil(size=_SQUARE, max_patches=4)
    template = _chatml("{{ '<IMG_CONTEXT>\\n' }}", "{{ '<video>\\n' }}")
    video = {"video_processor_type": "InternVLVideoProcessor", "size": _SQUARE}
    return "InternVL", config, tokenizer, pictures, template, {"image_seq_length": 4}, video


def llava():
    tokenizer, text = _tokenizer("<image>")
    config = {
        "text_config": text | {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model"},
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
    }
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=_SQUARE)
    settings = {
        "patch_size": 4,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    return "Llava", config, tokenizer, pictures, _SORTING, settings, None


def llava_onevision():
    tokenizer, text = _tokenizer("<image>", "<video>")
    grids = [[16 * down, 16 * across] for down in (1, 2, 3) for across in (1, 2, 3)]
    shared = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_3"}
    config = {
        "text_config": text | {"model_type": "qwen2"},
        "vision_config": _TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        **{
            f"{kind}_token_index": tokenizer.convert_tokens_to_ids(f"<{kind}>") for kind in ("image", "video")
        },
        "image_grid_pinpoints": grids,
        **shared,
    }
    pictures = transformers.LlavaOnevisionImageProcessorPil(size=_SQUARE, image_grid_pinpoints=grids)
    template = _SORTING.replace("{{ video }}", "<video>")
    video = {"video_processor_type": "LlavaOnevisionVideoProcessor", "size": _SQUARE}
    return "LlavaOnevision", config, tokenizer, pictures, template, shared | {"num_image_tokens": 16}, video


def smolvlm():
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer, text = _tokenizer("<image>", "<fake_token_around_image>", "<global-img>", *grid)
    config = {
        "text_config": text | {"model_type": "llama"},
        "vision_config": _TOWER,
        "scale_factor": 2,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": 0,
    }
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    video = {"video_processor_type": "SmolVLMVideoProcessor", **sizes}
    pictures = transformers.SmolVLMImageProcessorPil(**sizes)
    return "SmolVLM", config, tokenizer, pictures, _chatml("<image>", "<video>"), {"image_seq_len": 4}, video


def qwen2_audio():
    tokenizer, text = _tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    shape = {"d_model": 24, "encoder_ffn_dim": 40, "encoder_layers": 3, "encoder_attention_heads": 2}
    config = {
        "text_config": text | {"model_type": "qwen2"},
        "audio_config": shape | {"num_mel_bins": 16, "max_source_positions": 50},
        "audio_token_index": tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    }
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    return "Qwen2Audio", config, tokenizer, extractor, None, {}, None


def deepseek_vl():
    """Not one of plait's: examples/family adds it."""
    tokenizer, text = _tokenizer(image_token="<image>")
    config = {
        "text_config": text | {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        "image_token_id": tokenizer.image_token_id,
    }
    pictures = transformers.DeepseekVLImageProcessorPil(size=_SQUARE, min_size=4)
    return "DeepseekVL", config, tokenizer, pictures, _chatml("<image>", ""), {"num_image_tokens": 16}, None


_MAKERS = (qwen2_vl, qwen2_5_vl, qwen3_vl, gemma3, internvl, llava, llava_onevision, smolvlm, qwen2_audio)
FAMILIES = {make.__name__: make for make in _MAKERS}


def save_family(folder, family, text=(), vision=(), draw=0, **saving):
    """Saves the files of a release, with tensors under their released names. `draw` seeds the weights."""
    name, settings, tokenizer, medium, template, own, video = FAMILIES.get(family, family)()
    for section, changes in (("text_config", text), ("vision_config", vision)):
        if changes:
            settings[section] = settings[section] | changes
    with seeded_quietly():
        torch.manual_seed(torch.initial_seed() + draw)
        config = getattr(transformers, f"{name}Config")(**settings)
        model = getattr(transformers, f"{name}ForConditionalGeneration")(config)
        # Some start at zero or at one, where a wrong use of them would not show.
        for weight in model.parameters():
            weight.data += 0.08 * torch.randn_like(weight)
        model.save_pretrained(folder, **saving)
        tokenizer.save_pretrained(folder)
        medium.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps({"processor_class": f"{name}Processor", **own}))
    if video:
        (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def save_data(folder):
    """`seen` has images and videos, and `heard` has clips. In each, one row fails only in decoding."""
    rng = np.random.default_rng(0)

    def file(kind):
        suffix = {"image": "png", "video": "mp4", "audio": "flac"}[kind]
        path = folder / f"{rng.integers(10**9)}.{suffix}"
        if kind == "image":
            Image.fromarray(rng.integers(256, size=(*rng.integers(20, 70, 2), 3), dtype=np.uint8)).save(path)
        elif kind == "video":
            save_video(path, int(rng.integers(5, 30)), size=(48, 32), seed=int(rng.integers(99)))
        else:
            import soundfile

            soundfile.write(path, rng.uniform(-0.5, 0.5, rng.integers(3000, 24_000)), 16_000)
        return path

    def row(*kinds, damaged=False):
        files = [file(kind) for kind in kinds]
        if damaged:
            files[0].write_bytes(files[0].read_bytes()[: files[0].stat().st_size // 2])
        question, answer = (" ".join(rng.choice(WORDS, rng.integers(2, 12))) for _ in range(2))
        turns = {"user": "".join(f"<{kind}>" for kind in kinds) + question, "assistant": answer}
        return {
            "messages": [{"role": role, "content": text} for role, text in turns.items()],
            **{
                f"{kind}s": [path.name for each, path in zip(kinds, files, strict=True) if each == kind]
                for kind in kinds
            },
        }

    seen = [
        row("image"),
        row(),
        row("video", "image"),
        row("image", damaged=True),
        row("image", "image"),
        row("video"),
    ]
    heard = [row("audio"), row(), row("audio", damaged=True), row("audio", "audio"), row("audio")]
    for name, rows in (("seen", seen), ("heard", heard)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
