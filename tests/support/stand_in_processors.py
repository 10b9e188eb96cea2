"""For the families whose processors need torchvision: random inputs of the shapes that their towers take."""

import zlib

import torch
from vision_models import SEES_BOTH_WAYS, family_of


def _grid(count):
    return {"image_grid_thw": torch.tensor([[1, 4, 4]] * count)}


def _places(count):
    return {"image_position_ids": torch.cartesian_prod(torch.arange(2), torch.arange(2)).expand(count, -1, -1)}


def _shapes(count):
    return {"spatial_shapes": torch.tensor([[4, 4]] * count), "pixel_attention_mask": torch.ones(count, 16).long()}


def _sizes(count):
    return {"target_sizes": torch.tensor([[8, 8]] * count, dtype=torch.int32)}


# The tokens of one picture; its pixel values' shape, and the axis along which pictures are joined; other inputs.
INPUTS = {
    "cohere2_vision": (256, (1, 3, 512, 512), 0, lambda _: {}),
    "gemma4_unified": (4, (1, 4, 3 * 48**2), 0, _places),
    "kimi_k25": (4, (16, 3, 14, 14), 0, _grid),
    "lfm2_vl": (4, (1, 16, 3 * 16**2), 0, _shapes),
    "llama4": (256, (1, 3, 448, 448), 0, lambda _: {}),
    "minicpm_ocr": (16, (1, 3, 16, 64 * 16), 3, _sizes),
    "minimax_m3_vl": (4, (16, 6 * 14**2), 0, _grid),
    "muse_glimmer": (4, (16, 6 * 14**2), 0, _grid),
}
FAMILIES = dict.fromkeys(INPUTS, family_of({})) | {
    "gemma4_unified": family_of({}, text=SEES_BOTH_WAYS),
    "minicpm_ocr": family_of({}, config={"image_token_id": 511, "video_token_id": 510}),
}


class StandInProcessor:
    mark = "<image>"

    def __init__(self, model_type, _files, tokenizer):
        self._model_type, self._tokenizer = model_type, tokenizer

    def __call__(self, text, images):
        tokens, shape, axis, others = INPUTS[self._model_type]
        ids = self._tokenizer(text.replace(self.mark, self.mark * tokens), add_special_tokens=False)["input_ids"]
        seeds = [torch.Generator().manual_seed(zlib.crc32(image.tobytes())) for image in images]
        pixels = torch.cat([torch.randn(shape, generator=seed) for seed in seeds], axis)
        inputs = {"input_ids": torch.tensor([ids]), "pixel_values": pixels} | others(len(images))
        if self._model_type == "gemma4_unified":
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == self._tokenizer.image_token_id).long()
        return inputs
