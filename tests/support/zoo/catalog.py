"""Which architectures there are, and the half and the depth that each falls to."""

import random
import re
import zlib
from dataclasses import dataclass

DEPTHS = (2, 4, 8, 16)
_MAPPINGS = {
    "causal": "CAUSAL_LM",
    "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM",
    "speech": "SPEECH_SEQ_2_SEQ",
    "encoder": "MASKED_LM",
    "vision": "IMAGE_CLASSIFICATION",
    "vision-language": "IMAGE_TEXT_TO_TEXT",
}


@dataclass(frozen=True)
class Architecture:
    name: str
    """The model type. One that serves several kinds has the kind after a dot, from the second on."""
    kind: str
    class_name: str

    @property
    def half(self):
        """The kinds of one model type share their code, so they share a half."""
        return ("tuning", "held-out")[zlib.crc32(self.name.partition(".")[0].encode()) % 2]

    def depth(self, seed):
        return random.Random(f"{self.name} depth {seed}").choice(DEPTHS)


def architectures():
    from transformers.models.auto import modeling_auto

    found, classes = {}, set()
    for kind, mapping in _MAPPINGS.items():
        listed = getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").items()
        entries = [(model_type, names if isinstance(names, str) else names[0]) for model_type, names in listed]
        for model_type, class_name in sorted(entries, key=_is_alias):
            # A class is run once on text, and once more if it takes images.
            if (key := (class_name, kind == "vision-language")) not in classes:
                classes.add(key)
                name = f"{model_type}.{kind}" if model_type in found else model_type
                found[name] = Architecture(name, kind, class_name)
    return list(found.values())


def _is_alias(entry):
    """Several model types may share a class, which then goes by the one that it is named for."""
    model_type, class_name = entry
    return not class_name.lower().replace("_", "").startswith(re.sub("[-_.]", "", model_type))
