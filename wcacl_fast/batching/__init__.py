"""From examples to packed tensors: which make a batch, which share a pass, and how they are laid out."""
