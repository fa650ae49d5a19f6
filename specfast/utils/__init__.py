"""Helpers that know nothing of models: the machine's resources, atomic saving and logging."""
