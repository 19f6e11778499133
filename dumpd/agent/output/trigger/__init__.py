"""Holds a capture's steps in memory until a condition fires, and then writes the steps that led to it."""
