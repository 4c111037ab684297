"""One HTML page about a database. It holds its own style, script and data."""

from metasched.report.page import live_page, whole_page

__all__ = ["live_page", "whole_page"]
