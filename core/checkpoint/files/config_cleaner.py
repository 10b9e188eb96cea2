"""The configs of an export, in which trainers and other tools leave paths, file names and even rows of data.

Numbers, switches and nulls always stay. Text stays only if it is of a kind that is listed here as one that loaders
read. The keys themselves cannot be listed, as each family has its own and a lost one changes the model.
"""

import re
from collections.abc import Collection
from typing import Any

# Keys, by their last words, that hold the model's own text.
_MODEL_TEXT = re.compile(
    r"(.*_)?(tokens?|tokens_decoder|templates?|schema|prompts?|placeholder|prefix|suffix|tag|regex|pattern"
    r"|id2label|label2id|stop_strings)"
)
# Keys under which even one word names something of the user's.
_USERS = re.compile(r"(?i)(.*_)?(path|file|filename|dir|folder|url|data|dataset|column|run_name|tokenizer)s?(_name)?")
# One word such as `silu`, a special token such as `<image>`, or numbers and signs.
_WORD = re.compile(r"[\w*+,-]*|<[^<>\s]*>|[\d\s.,:]*")
# Keys that hold a dotted name, such as `torch.nn.Tanh` or `5.0.0.dev0`.
_DOTTED = re.compile(r"(.*_)?(class|type|dtype|function|fn|version|architecture)s?|_*version_*")
_DOTTED_WORD = re.compile(r"[\w.+-]*")
# A layer's path, or a regular expression for some.
_LAYERS = re.compile(r"(?![A-Za-z]:\\|\\\\)[^\s/]*")
QUANTIZATION = re.compile(r"(.*_)?(quant|quantize|quantization|compression)(_config)?(\.json)?")
_CODE = re.compile(r"(?:(?P<owner>.*)--)?(?P<name>(?P<module>[\w-]+)\.\w+)")


class ConfigCleaner:
    def __init__(self, files: Collection[str] = ()) -> None:
        """`files` are the export's, which a config may name."""
        self.files = files
        self.dropped: list[str] = []

    def section(self, section: dict[str, Any], names_layers: bool) -> dict[str, Any]:
        result = {}
        for key, value in section.items():
            within = names_layers or bool(QUANTIZATION.fullmatch(key))
            if key == "auto_map":
                result[key] = self._code(value)
            elif _MODEL_TEXT.fullmatch(key):
                result[key] = value
            elif (_LAYERS if names_layers else _WORD).fullmatch(key) and self._is_listed(key, value, within):
                result[key] = self._inside(value, within)
            else:
                self.dropped.append(key)
        return result

    def _inside(self, value: Any, names_layers: bool) -> Any:
        if isinstance(value, list):
            return [self._inside(each, names_layers) for each in value]
        return self.section(value, names_layers) if isinstance(value, dict) else value

    def _is_listed(self, key: str, value: Any, names_layers: bool) -> bool:
        """A section within `value` is judged by its own keys."""
        if isinstance(value, list):
            return all(self._is_listed(key, each, names_layers) for each in value)
        if not isinstance(value, str) or not value or value in self.files:
            return True
        if _USERS.fullmatch(key):
            return False
        if names_layers and _LAYERS.fullmatch(value):
            return True
        return bool(_WORD.fullmatch(value) or (_DOTTED.fullmatch(key) and _DOTTED_WORD.fullmatch(value)))

    def _code(self, value: Any) -> Any:
        """`OWNER--module.Class` names code elsewhere: on the Hub, or in the folder that a trainer began from."""
        if isinstance(value, dict):
            return {key: self._code(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._code(each) for each in value]
        if isinstance(value, str) and (found := _CODE.fullmatch(value)):
            on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", found["owner"] or "")
            return value if on_hub and f"{found['module']}.py" not in self.files else found["name"]
        return value
