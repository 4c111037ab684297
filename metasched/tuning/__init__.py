"""The loop that joins a strategy, the builders, the runner and the database."""
