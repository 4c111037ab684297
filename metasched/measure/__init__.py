"""Checks and times candidates, whatever their kind."""
