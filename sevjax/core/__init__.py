"""Pure array functions: hierarchies, severity, decision rules, losses and uncertainty."""
