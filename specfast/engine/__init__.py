"""Requests, the scheduler, the engine loop and the public Engine."""
