"""Plumbing that knows nothing of networks: the console, tables, whole files and HTML pages."""
