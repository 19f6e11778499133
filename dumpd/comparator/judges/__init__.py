"""Decides for each measurement whether it agrees, differs or is undecided. No decision is revised."""
