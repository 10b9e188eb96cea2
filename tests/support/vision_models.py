"""Small random vision-language models whose processors and chat templates work, and pictures to show them."""

import io
import json

import numpy as np
from PIL import Image
from small import write_model

from bitlathe.core.calibration.chat_template import Chat
from bitlathe.core.calibration.picture_samples import PictureSampler
from bitlathe.core.calibration.pictures.picture import Picture
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.checkpoint.tokenizer.loading import load_tokenizer
from bitlathe.core.network.vision_encoder import VisionEncoder

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
FIRST_FREE_TOKEN = 490  # config.json's own marks lie above it


def family_of(images, mark="<image>", tokens=(), processor=None, config=None, text=None, **named):
    """`named` are the tokenizer's attributes, and `tokens` those that only the processor names."""
    return {
        "images": images,
        "mark": mark,
        "tokens": tokens,
        "named": {"image_token": "<image>", "video_token": "<video>"} | named,
        "processor": processor or {},
        "config": config or {},
        "text": text or {},
    }


def _qwen(patch, kind="Qwen2VLImageProcessor", **more):
    size = {"shortest_edge": (2 * patch) ** 2, "longest_edge": 16 * (2 * patch) ** 2}
    images = {"image_processor_type": kind, "patch_size": patch, "size": size} | more
    marks = {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    return family_of(images, "<|vision_start|><image><|vision_end|>", **marks)


def _glm(kind="Glm4vImageProcessor", **more):
    family = _qwen(14, kind, **more) | {"mark": "<|begin_of_image|><image><|end_of_image|>"}
    marks = {"image_start_token": "<|begin_of_image|>", "image_end_token": "<|end_of_image|>"}
    marks |= {"video_start_token": "<|begin_of_video|>", "video_end_token": "<|end_of_video|>"}
    return family | {"named": family["named"] | marks}


def _square(side):
    return {"size": {"height": side, "width": side}}


_CLIP = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
_LLAVA = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
_PINS = {"image_grid_pinpoints": [[56, 112], [112, 56]]}
_NEXT = family_of(_CLIP | _PINS, processor=_LLAVA, config=_PINS)
_WIDE_PINS = {"image_grid_pinpoints": [[384, 384]]}
_TILES = {"size": {"longest_edge": 448}, "max_image_size": {"longest_edge": 224}}
_TILE_TOKENS = ("<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
_TILE_TOKENS += tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))
_IDEFICS = family_of(_TILES, tokens=_TILE_TOKENS, processor={"image_seq_len": 1}, config={"scale_factor": 7})
_PIXTRAL = {"size": {"longest_edge": 112}, "patch_size": 14}
_MERGED = {"patch_size": 14, "spatial_merge_size": 2}
_GEMMA = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_GEMMA4 = _GEMMA | {"audio_token": "<audio>", "boa_token": "<start_of_audio>", "eoa_token": "<end_of_audio>"}
_BRACKETS = [f"{name}_{side}" for name in ("image", "image_id", "slice") for side in ("start", "end")]
_MINICPM = family_of(
    {"scale_resolution": 128, "patch_size": 16},
    config={"image_token_id": 511, "video_token_id": 510},
    **{f"{name}_token": f"<{name}>" for name in _BRACKETS},
)
SEES_BOTH_WAYS = {"use_bidirectional_attention": "vision"}

FAMILIES = {
    "cohere_compass": _qwen(16, "CohereCompassImageProcessor")
    | {"mark": "<|IMAGE_PAD|>", "named": {"image_token": "<|IMAGE_PAD|>", "video_token": "<|VIDEO_PAD|>"}}
    | {"config": {"vision_config": {"out_hidden_size": 512}}},
    "cosmos3_edge": _qwen(16, "Cosmos3EdgeImageProcessor"),
    "exaone4_5": _qwen(14),
    "gemma3": family_of(
        _square(224),
        "<start_of_image>",
        processor={"image_seq_length": 49},
        config={"mm_tokens_per_image": 49},
        **_GEMMA,
    ),
    "gemma4": family_of({"max_soft_tokens": 70}, text=SEES_BOTH_WAYS, tokens=("<|video|>",), **_GEMMA4),
    "glm4v": _glm(),
    "glm4v_moe": _glm(),
    "glm5_next": _glm("Glm5NextImageProcessor"),
    "glm_ocr": _glm() | {"processor": {"processor_class": "Glm46VProcessor"}},
    "idefics3": _IDEFICS,
    "internvl": family_of(
        _square(448) | {"max_patches": 1},
        context_image_token="<image>",
        start_image_token="<img>",
        end_image_token="</img>",
    ),
    "lfm3_vl": _qwen(16),
    "lighton_ocr": family_of(_PIXTRAL, processor=_MERGED, image_break_token="[IMG_BREAK]", image_end_token="[IMG_END]"),
    "llava": family_of(_CLIP, processor=_LLAVA),
    "llava_next": _NEXT,
    "llava_next_video": _NEXT,
    "llava_onevision": family_of(
        _square(384) | _WIDE_PINS,
        processor={"num_image_tokens": 729, "vision_feature_select_strategy": "full"},
        config=_WIDE_PINS,
    ),
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "mistral3": family_of(
        _PIXTRAL, tokens=("[IMG_BREAK]", "[IMG_END]"), processor=_MERGED | {"image_token": "<image>"}
    ),
    "paddleocr_vl": _qwen(14, "PaddleOCRVLImageProcessor"),
    "paligemma": family_of(_square(224) | {"image_seq_length": 256}, mark=None),
    "qwen2_5_vl": _qwen(14),
    "qwen2_vl": _qwen(14),
    "qwen3_5": _qwen(16),
    "qwen3_5_moe": _qwen(16),
    "qwen3_vl": _qwen(16),
    "qwen3_vl_moe": _qwen(16),
    "qwen4_exp": _qwen(16),
    "smolvlm": _IDEFICS,
}


def seeing_model(model_type, folder, family=None):
    """The folder, holding a bfloat16 checkpoint with its processor's files."""
    family = family or FAMILIES[model_type]
    write_model(model_type, folder, family["text"], None, family["config"])
    config = json.loads((folder / "config.json").read_text())
    named = family["named"]
    ids = {}
    for name, token in named.items():
        if (number := config.get(f"{name}_id", config.get(f"{name}_index"))) is not None:
            ids[token] = number
    others = [token for token in dict.fromkeys([*named.values(), *family["tokens"]]) if token not in ids]
    _add_tokens(folder / "tokenizer.json", ids | {token: FIRST_FREE_TOKEN - each for each, token in enumerate(others)})
    template = family["mark"] and TEMPLATE.replace("PICTURE", family["mark"])
    _update(folder / "tokenizer_config.json", {"extra_special_tokens": named, "chat_template": template})
    _update(folder / "preprocessor_config.json", family["images"])
    (folder / "processor_config.json").write_text(json.dumps(family["processor"]))
    return folder


def _update(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=2))


def _add_tokens(path, ids):
    """Each takes the place of a word."""
    document = json.loads(path.read_text(encoding="utf-8"))
    words = {word: number for word, number in document["model"]["vocab"].items() if number not in ids.values()}
    document["model"]["vocab"] = words | ids
    like = document["added_tokens"][0]
    document["added_tokens"] += [like | {"id": number, "content": token} for token, number in ids.items()]
    path.write_text(json.dumps(document), encoding="utf-8")


def picture_bytes(seed, size=(96, 64)):
    """A PNG of smooth random colours."""
    colours = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    saved = io.BytesIO()
    Image.fromarray(colours).resize(size).save(saved, "PNG")
    return saved.getvalue()


def picture(seed, size=(96, 64)):
    return Picture.from_bytes(picture_bytes(seed, size))


def two_pictures():
    """A conversation with a wide picture and a tall one, and text before, between and after them."""
    question = ["Here is", picture(0), "and here", picture(1, (64, 128)), "What do the two have in common?"]
    answer = ["Both of them show the old stone bridge."]
    return Chat([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])


def sampler_for(checkpoint, device, dtype, context=4096):
    """A sampler whose samples the checkpoint's own tower embeds."""
    tokenizer, vision = load_tokenizer(checkpoint.folder), checkpoint.vision()
    encoder = VisionEncoder(vision.document, vision.processor_files, tokenizer)
    encoder.attach(vision, device, dtype)
    return PictureSampler(Encoder(tokenizer, RowCounts()), lambda: encoder, context)
