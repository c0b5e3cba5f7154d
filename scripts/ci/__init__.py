"""Checks that `.ci/run` calls, and their parts."""
