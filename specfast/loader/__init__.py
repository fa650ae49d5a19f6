"""Sizes, shards and packs a model for a back end."""
