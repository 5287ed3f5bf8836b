"""Decision rules, recalibration and risk control."""
