"""Public functions that validate their arguments and delegate to lower layers."""
