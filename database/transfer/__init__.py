"""Moves records between databases, through files."""
