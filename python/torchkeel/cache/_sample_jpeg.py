"""A JPEG file that needs no encoder, for calls that compile or check the decoder."""

import struct


def sample_jpeg() -> bytes:
    """64 grey blocks, each one level above the last, with a horizontal coefficient of 24."""

    def segment(marker: int, body: bytes) -> bytes:
        return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body

    return b"".join(
        (
            b"\xff\xd8",
            segment(0xDB, bytes([0] + [8] * 64)),  # Every quantisation step is 8.
            segment(0xC0, struct.pack(">BHHBBBB", 8, 64, 64, 1, 1, 0x11, 0)),
            segment(0xC4, bytes([0x00, 1] + [0] * 15 + [1])),  # DC: 0 is a one-bit difference.
            segment(0xC4, bytes([0x10, 0, 2] + [0] * 14 + [0, 2])),  # AC: 00 ends, 01 is two bits.
            segment(0xDA, bytes([1, 1, 0x00, 0, 63, 0])),
            bytes([0b0_1_01_11_00] * 64),
            b"\xff\xd9",
        )
    )
