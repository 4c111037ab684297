"""Alembic's scripts. `connection.py` runs them when a database is opened."""
