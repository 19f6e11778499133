"""Reads the folders that SGLang's dumper writes."""
