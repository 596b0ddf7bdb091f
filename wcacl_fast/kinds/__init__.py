"""The kinds of task: how each reads its rows and decodes its logits, in NumPy alone."""

from wcacl_fast.kinds.base import Kind
from wcacl_fast.kinds.settings import KINDS
from wcacl_fast.kinds.spec import TaskSpec

__all__ = ["KINDS", "Kind", "TaskSpec"]
