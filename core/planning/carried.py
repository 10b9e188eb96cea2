"""What an export carries unquantized beside the language model: vision towers and multi-token-prediction layers."""

import math
from dataclasses import dataclass, field

from bitlathe.core.architecture.model import MAX_BLOCKS, Architecture, Shapes
from bitlathe.core.architecture.names import carried_modules
from bitlathe.core.architecture.spellings import is_carried
from bitlathe.core.architecture.tensor_info import Headers
from bitlathe.core.architecture.vision_tower import read_vision_tower
from bitlathe.core.checkpoint.pieces import find_pieces
from bitlathe.core.formats.choices import HEADER_ENTRY, PLAIN
from bitlathe.core.planning.footprint import FLOAT32, predictor_shapes

_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_OWN_TABLES = ("deepseek_v32",)  # derived families whose draft layer stores its own embedding and head


@dataclass(frozen=True)
class Carried:
    modules: list[str]  # to be declared as unquantized
    size_bytes: int
    tower_bytes: int  # that part which a server loads
    parameters: int
    partial: bool = False  # a tower of unknown size is left out
    shapes: Shapes | None = field(default=None, compare=False)  # None: the headers are not at hand


def find_carried(architecture: Architecture, headers: Headers | None) -> Carried:
    """`architecture` is the padded one. With no headers, the sizes are estimated from the config."""
    if not headers:
        return _from_config(architecture)
    shapes: Shapes = {}
    wide: set[str] = set()
    if architecture.carried:
        predictors = predictor_shapes(architecture)
        for name, piece in find_pieces(architecture, headers).items():
            if is_carried(architecture, name):
                shapes[name] = predictors.get(name, piece.shape)
                if headers[piece.stored].dtype == "F32":
                    wide.add(name)
    size = sum((FLOAT32 if name in wide else PLAIN) * math.prod(shape) + HEADER_ENTRY for name, shape in shapes.items())
    towers = tuple(f"{tower}." for tower in architecture.towers)
    served = sum(PLAIN * math.prod(shape) for name, shape in shapes.items() if name.startswith(towers))
    return Carried(_modules(architecture, shapes), size, served, _parameters(shapes), shapes=shapes)


def _from_config(architecture: Architecture) -> Carried:
    shapes = predictor_shapes(architecture)
    tower = read_vision_tower(architecture.document) if architecture.towers else None
    in_tower = tower.parameters(architecture.config.size("hidden_size")) if tower else 0
    parameters = _parameters(shapes) + _undescribed_drafts(architecture) + in_tower
    hears = isinstance(architecture.document.get("audio_config"), dict)
    return Carried(
        modules=_modules(architecture, shapes),
        size_bytes=PLAIN * parameters + HEADER_ENTRY * len(shapes),
        tower_bytes=PLAIN * in_tower,
        parameters=parameters,
        partial=bool(architecture.towers) and (tower is None or hears),
    )


def _undescribed_drafts(architecture: Architecture) -> int:
    """The parameters of the draft layers that transformers does not build. Each is taken to be like the last block."""
    config = architecture.config
    if architecture.family.describes_drafts:
        return 0
    count = next(filter(None, map(config.count, _DRAFT_COUNTS)), 0)
    if not count:
        return 0
    hidden = config.size("hidden_size")
    block = _parameters(architecture.block_shapes(len(architecture.blocks) - 1))
    projection = 2 * hidden * hidden  # of the hidden state and the next token's embedding
    tables = 2 * config.size("vocab_size") * hidden if architecture.model_type in _OWN_TABLES else 0
    return min(count, MAX_BLOCKS) * (block + projection + tables)


def _modules(architecture: Architecture, shapes: Shapes) -> list[str]:
    matrices = [name for name, shape in shapes.items() if name.endswith(".weight") and len(shape) == 2]
    return carried_modules(architecture) + sorted(name.removesuffix(".weight") for name in matrices)


def _parameters(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
