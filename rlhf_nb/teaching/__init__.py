"""Exercises, their checks and grading, and a world small enough to solve exactly."""
