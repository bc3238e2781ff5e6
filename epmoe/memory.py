"""How much memory a group takes, without building one."""

from typing import NamedTuple

from epmoe.comm.peer import control_bytes, region_bytes
from epmoe.comm.placement import even_share
from epmoe.errors import check_integer, check_width, lookup
from epmoe.formats import FAMILIES
from epmoe.kernels.workspace import LayerShape
from epmoe.limits import MAX_EXPERTS, MAX_RANKS, MAX_ROUTES, MAX_TOP_K


class Memory(NamedTuple):
    heap: int
    scratch: int


def memory_needed(
    family: str,
    hidden: int,
    intermediate: int,
    num_experts: int,
    top_k: int,
    *,
    ranks: int,
    max_tokens: int,
) -> Memory:
    """The bytes on each rank that any number of such layers share on the peer transport.

    Experts are taken to be spread evenly. Calibrated layers need 4 bytes less for each route.
    """
    check_width("hidden", hidden)
    check_width("intermediate", intermediate)
    ranks = check_integer("ranks", ranks, 1, MAX_RANKS)
    top_k = check_integer("top_k", top_k, 1, MAX_TOP_K)
    max_tokens = check_integer("max_tokens", max_tokens, 1, MAX_ROUTES // (ranks * top_k))
    held = len(even_share(check_integer("num_experts", num_experts, 1, MAX_EXPERTS), 0, ranks))
    shape = LayerShape(lookup("family", family, FAMILIES), hidden, intermediate, top_k, held, False)
    inbox, returns, scratch = region_bytes([shape], ranks, max_tokens)
    return Memory(control_bytes(ranks) + inbox + returns, scratch)
