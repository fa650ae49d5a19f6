"""The measurements and the tuning of gpu_check.py."""
