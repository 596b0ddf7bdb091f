"""Any number of ranks, under DeepSpeed's ZeRO stages 0 to 3."""
