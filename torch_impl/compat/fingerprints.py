"""TensorFlow's hash functions, bit for bit. Python's integers are cut to 64 bits where it matters.

`farm_hash` follows `farmhashna::Hash64` of Google's FarmHash (MIT licence).
"""

import struct

MASK_64 = (1 << 64) - 1
FARM_PRIMES = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def _rotate_right(x: int, bits: int) -> int:
    x &= MASK_64
    return (x >> bits | x << (64 - bits)) & MASK_64


def _shift_mix(x: int) -> int:
    x &= MASK_64
    return x ^ x >> 47


def _farm_pair(u: int, v: int, factor: int) -> int:
    a = _shift_mix((u ^ v) * factor)
    return _shift_mix((v ^ a) * factor) * factor & MASK_64


def _farm_short(data: bytes) -> int:
    """For up to 16 bytes."""
    k0, _, k2 = FARM_PRIMES
    size, factor = len(data), k2 + 2 * len(data)
    if size >= 8:
        a, b = struct.unpack("<2Q", data[:8] + data[-8:])
        a += k2
        u, v = _rotate_right(b, 37) * factor + a, (_rotate_right(a, 25) + b) * factor
        return _farm_pair(u, v, factor)
    if size >= 4:
        a, b = struct.unpack("<2I", data[:4] + data[-4:])
        return _farm_pair(size + (a << 3), b, factor)
    if size:
        y, z = data[0] + (data[size // 2] << 8), size + (data[-1] << 2)
        return _shift_mix(y * k2 ^ z * k0) * k2 & MASK_64
    return k2


def _farm_medium(data: bytes) -> int:
    """For 17 to 64 bytes."""
    _, k1, k2 = FARM_PRIMES
    factor = k2 + 2 * len(data)
    a, b, d, c = struct.unpack("<4Q", data[:16] + data[-16:])
    a, c, d = a * (k1 if len(data) <= 32 else k2), c * factor, d * k2
    y = _rotate_right(a + b, 43) + _rotate_right(c, 30) + d
    z = _farm_pair(y, a + _rotate_right(b + k2, 18) + c, factor)
    if len(data) <= 32:
        return z
    e, f, g, h = struct.unpack("<4Q", data[16:32] + data[-32:-16])
    e, g, h = e * factor, (y + g) * factor, (z + h) * factor
    u = _rotate_right(e + f, 43) + _rotate_right(g, 30) + h
    return _farm_pair(u, e + _rotate_right(f + a, 18) + g, factor)


def _farm_weak(words: tuple[int, ...], a: int, b: int) -> tuple[int, int]:
    w, x, y, z = words
    b = _rotate_right(b + a + w + z, 21) + _rotate_right(a + w + x + y, 44) + a + w
    return (a + w + x + y + z) & MASK_64, b & MASK_64


def _farm_long(data: bytes) -> int:
    """For over 64 bytes, in blocks of 64. The last block may overlap the one before."""
    k0, k1, k2 = FARM_PRIMES
    x, y = 81 * k2 + int.from_bytes(data[:8], "little"), 81 * k1 + 113
    z = _shift_mix(y * k2 + 113) * k2
    v0 = v1 = w0 = w1 = 0
    factor, nine, last = k1, 1, len(data) - 64
    for start in (*range(0, last, 64), last):
        if start == last:
            factor, nine = k1 + ((z & 0xFF) << 1), 9
            w0 += (len(data) - 1) % 64
            v0 += w0
            w0 += v0
        words = struct.unpack_from("<8Q", data, start)
        x = _rotate_right(x + y + v0 + words[1], 37) * factor ^ w1 * nine
        y = _rotate_right(y + v1 + words[6], 42) * factor + v0 * nine + words[5]
        z = _rotate_right(z + w0, 33) * factor
        v0, v1 = _farm_weak(words[:4], v1 * factor, x + w0)
        w0, w1 = _farm_weak(words[4:], z + w1, y + words[2])
        x, z = z, x
    u = _farm_pair(v0, w0, factor) + _shift_mix(y) * k0 + z
    return _farm_pair(u, _farm_pair(v1, w1, factor) + x, factor)


def farm_hash(data: bytes) -> int:
    """FarmHash's Fingerprint64, as in `tf.strings.to_hash_bucket_fast`."""
    if len(data) <= 16:
        return _farm_short(data)
    return _farm_medium(data) if len(data) <= 64 else _farm_long(data)


def _sip_rounds(v0: int, v1: int, v2: int, v3: int, count: int) -> tuple[int, int, int, int]:
    for _ in range(count):
        v0, v2 = (v0 + v1) & MASK_64, (v2 + v3) & MASK_64
        v1, v3 = _rotate_right(v1, 51) ^ v0, _rotate_right(v3, 48) ^ v2
        v0, v2 = (_rotate_right(v0, 32) + v3) & MASK_64, (v2 + v1) & MASK_64
        v1, v3 = _rotate_right(v1, 47) ^ v2, _rotate_right(v3, 43) ^ v0
        v2 = _rotate_right(v2, 32)
    return v0, v1, v2, v3


def sip_hash(data: bytes, key: tuple[int, int]) -> int:
    """SipHash-2-4, as in `tf.strings.to_hash_bucket_strong`."""
    k0, k1 = key[0] & MASK_64, key[1] & MASK_64
    v0, v1 = k0 ^ 0x736F6D6570736575, k1 ^ 0x646F72616E646F6D
    v2, v3 = k0 ^ 0x6C7967656E657261, k1 ^ 0x7465646279746573
    padded = data + bytes(7 - len(data) % 8) + bytes([len(data) % 256])
    for (word,) in struct.iter_unpack("<Q", padded):
        v0, v1, v2, v3 = _sip_rounds(v0, v1, v2, v3 ^ word, 2)
        v0 ^= word
    v0, v1, v2, v3 = _sip_rounds(v0, v1, v2 ^ 0xFF, v3, 4)
    return v0 ^ v1 ^ v2 ^ v3


def join_hashes(first: int, second: int) -> int:
    """TensorFlow's `FingerprintCat64`."""
    factor = 0xC6A4A7935BD1E995
    mixed = first ^ factor ^ _shift_mix(second * factor) * factor
    return _shift_mix(_shift_mix(mixed * factor) * factor)
