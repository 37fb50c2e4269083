"""Installs the project as a user would, and runs it there."""
