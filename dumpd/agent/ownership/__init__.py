"""Shows what, in a step that several users share, is one request's. Whatever is not shown to be is left out."""
