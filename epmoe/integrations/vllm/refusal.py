"""The answer for a layer that epmoe does not serve."""


class NotServed(Exception):
    """The layer stays with vLLM. The text completes "... stays with vLLM, because"."""
