"""Proposers guess a tree of tokens for each row, and one verifier keeps those that the model agrees with."""
