"""Turns decisions into what a reader gets: causes, gaps, notes, figures and the summary."""
