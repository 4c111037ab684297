"""Tuning on a Ray cluster: builds are tasks, and each device has a runner actor."""
