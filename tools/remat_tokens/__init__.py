"""The parts of make_tokens.py."""
