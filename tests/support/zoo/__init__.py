"""Small random models of every family that transformers has, with bugs planted by program.

`catalog`, `index`, `floor`, `verdicts` and `isolation` do not import transformers, so kept captures are judged quickly.
"""
