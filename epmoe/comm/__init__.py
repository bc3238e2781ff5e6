"""Sending tokens to the ranks that hold their experts, and bringing the results home."""
