"""All that knows DeepSpeed. Only `internals.py` reaches past its documented interface."""
