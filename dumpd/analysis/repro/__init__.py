"""Writes a folder that runs the module at fault alone."""
