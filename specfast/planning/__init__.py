"""Decides how much each round drafts."""
