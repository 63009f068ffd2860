"""Searching for faster schedules, and keeping the winners."""
