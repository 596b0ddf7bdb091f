"""Whether a task's texts are English, which decides between the encoders that `recipe = "auto"` knows."""

import re
from itertools import islice
from typing import Any

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.locations import require_present, sources_of
from wcacl_fast.kinds import KINDS
from wcacl_fast.kinds.settings import resolved

# A fifth of English prose, and rare in other languages: so not "a", "in", "is", "of", "to" or "was".
_COMMON = re.compile(
    "the|and|that|with|this|it|you|your|my|not|are|have|has|be|from|they|what|how|which|were|been|would|can"
    "|does|his|she|our|but|there|when|at|for"
)
_LEAST_SHARE = 0.06
_TEXTS = 2000


def is_english(config: TaskConfig, in_memory: Any = None) -> bool:
    """Bare keywords count as not English. A multilingual encoder reads those too."""
    if config.preset:
        return True
    require_present(config, source := sources_of(config, in_memory)["train"])
    texts = islice(KINDS[resolved(config).kind].reader(config).texts(source), _TEXTS)
    words = [word for text in texts for word in re.findall(r"[a-z]+|[^\W\d_a-z]{1,3}", text[:1000].lower())]
    return sum(bool(_COMMON.fullmatch(word)) for word in words) >= _LEAST_SHARE * len(words)
