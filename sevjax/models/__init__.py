"""Network architectures, their pretrained weights and out-of-distribution detection."""
