"""Builds, checks and times candidates, in worker processes that are allowed to die."""
