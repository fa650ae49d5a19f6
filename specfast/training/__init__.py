"""Trains acceptance heads."""
