"""What takes a pass and a step: plain PyTorch, CUDA graphs, or DeepSpeed."""
