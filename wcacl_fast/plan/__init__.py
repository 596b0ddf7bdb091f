"""The rules that decide what an experiment leaves open."""
