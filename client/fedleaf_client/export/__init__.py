"""From an ensemble to model.onnx, with its calibration and its detector of unfamiliar pictures."""
