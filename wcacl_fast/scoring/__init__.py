"""What a model's logits are worth: metrics, intervals, baselines, calibration and mistakes."""
