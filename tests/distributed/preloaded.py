"""What the server of `forked.py` does once, and would otherwise take seconds in every rank."""

import gc
from importlib import import_module

from deepspeed.ops.op_builder.builder import _cpu_info
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

SLOW_IMPORTS = [
    "pytest",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # ZeRO imports it as it starts, and with it all of Inductor
    "setuptools",
    "sklearn.linear_model",
    "sklearn.metrics",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
    "wcacl_fast.cli.commands",
    "wcacl_fast.workflows.train",
]

for name in SLOW_IMPORTS:
    import_module(name)
_cpu_info()  # it starts another Python, and remembers the answer
get_checkpoint_conversion_mapping("bert")  # the first call compiles every model's patterns
gc.freeze()  # a collection in a rank would walk all the imports, and copy their pages
