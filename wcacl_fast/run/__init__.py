"""A run's folder: its stored plan, its checkpoints, its results, and their earlier formats."""
