"""What surrounds a loop: the run's folder, its checkpoints, its progress and the signals that stop it."""
