"""The bytes that one step moves between ranks, counted from its routing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from epmoe.comm.arena import Arena
from epmoe.formats import Format, Rows


class Traffic(NamedTuple):
    """What one rank sends to the others, apart from a few words of signals."""

    tokens: int
    routes: int
    returns: int


def count_traffic(
    owners: Sequence[Tensor], fmt: Format, hidden: int, routes_go_to_all: bool
) -> list[Traffic]:
    """For each rank, from the rank that serves each of its routes: [T, K], negative for none."""
    size = len(owners)
    token_bytes = sum(p.nbytes for p in Rows.allocate(1, hidden, fmt, Arena()) if p is not None)
    copies, results = torch.zeros(2, size, size, dtype=torch.int64)  # by source and destination
    for source, served_by in enumerate(owners):
        for rank in set(range(size)) - {source}:
            copies[source, rank] = (served_by == rank).any(1).sum()
            results[source, rank] = (served_by == rank).sum()
    traffic = []
    for rank, served_by in enumerate(owners):
        sent, (tokens, top_k) = int(copies[rank].sum()), served_by.shape
        routes = 4 * top_k * (tokens * (size - 1) if routes_go_to_all else sent)
        traffic.append(
            Traffic(sent * token_bytes, routes, int(results[:, rank].sum()) * 2 * hidden)
        )
    return traffic
