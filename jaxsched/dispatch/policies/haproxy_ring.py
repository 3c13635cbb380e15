"""The shares that HAProxy's hash ring gives to servers of the default weight.

`balance random` draws a number and takes the server with the nearest point on the ring. A server of weight 1 has only
16 points, at hashes of its number, so equal servers get unequal shares: from 0.74 to 1.16 of an even one among four.
"""

from functools import cache

import numpy as np

POINTS, KEYS_PER_SERVER = 16, 4096
MOST_SERVERS = 256  # a larger fleet is given even shares


def _hash(key: np.ndarray) -> np.ndarray:
    """Bob Jenkins's 32-bit integer hash of six shifts, times the prime by which HAProxy spreads it."""
    key = key + 0x7ED55D16 + (key << 12)
    key = key ^ 0xC761C23C ^ (key >> 19)
    key = key + 0x165667B1 + (key << 5)
    key = (key + 0xD3A2646C) ^ (key << 9)
    key = key + 0xFD7046C5 + (key << 3)
    key = key ^ 0xB55A4F09 ^ (key >> 16)
    return key * 3221225473


def shares(servers: int) -> np.ndarray:
    """[servers] The chance that one draw falls to each. HAProxy numbers its servers from 1."""
    owner, point = np.divmod(np.arange(servers * POINTS, dtype=np.uint32), POINTS)
    place = _hash((owner + 1) * KEYS_PER_SERVER + point) / 2**32
    order = place.argsort()
    to_next = np.diff(place[order], append=place.min() + 1)
    return np.bincount(owner[order], (to_next + np.roll(to_next, 1)) / 2)


@cache
def share_table(width: int) -> np.ndarray:
    """[sizes, width] Row n - 1 has the shares of n servers. The last row is even, for any larger fleet."""
    table = np.ones((min(width, MOST_SERVERS) + 1, width), np.float32)
    for servers in range(1, len(table)):
        table[servers - 1, :servers] = servers * shares(servers)
    return table
