"""What plait refuses to read. Each is far above real use, and stops a bad file from taking the machine."""

MIB = 1 << 20

PIXELS = 178_956_970
"""The pixels of one image or frame. It is Pillow's own bound, which another library may have lifted."""
ENLARGED_PIXELS = 1 << 25
"""The most pixels that a row may ask an image or a frame to have."""
CLIP_SECONDS = 2 * 3600
VIDEO_FRAMES = 3_000_000
"""A day of video at 30 frames a second."""
ROW_BYTES = 64 * MIB
"""The bytes of one row of JSON, CSV or plain text."""
NESTING = 64
MEDIA_BYTES = 512 * MIB
"""The bytes of one media file that is downloaded or in an archive, and of a parquet or Arrow row."""
DATA_DOWNLOAD_BYTES = 100 * 1024 * MIB
PATTERN_NAMES = 1_000_000
"""The names that one brace pattern may stand for."""

SILENT_SECONDS = 20.0
"""How long a server may send nothing."""
MEDIA_DOWNLOAD_SECONDS = 120.0
DOWNLOAD_TRIES = 3


def in_words(size: int) -> str:
    """A limit in bytes, as a message gives it."""
    return f"{size // MIB:,} MiB" if size >= MIB else f"{size:,} bytes"
