"""The one place that imports DeepSpeed, which takes seconds and is an optional dependency."""

import logging
import sys
import warnings
from contextlib import redirect_stdout
from functools import cache
from typing import Any

# Warnings about what is done here on purpose, and which no user could act on.
_NOISE = ("accelerator to CPU", "untested optimizer", "before it has started", "unknown inputs or outputs")


@cache
def import_deepspeed() -> Any:
    logging.getLogger("DeepSpeed").addFilter(_is_news)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    with redirect_stdout(sys.stderr):  # its logger keeps the stream that it finds, and stdout is for results
        import deepspeed

        # It would compile this for a minute, and leave files behind in /dev/shm. Reading the list probes
        # every op, which on a GPU only prints warnings.
        if deepspeed.get_accelerator().device_name() == "cpu":
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def _is_news(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in _NOISE)
