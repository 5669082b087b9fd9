"""Small clips, and what a plain sequential decode makes of them."""

from fractions import Fraction

import numpy as np
from PIL import Image


def save_video(
    path, frames, size=(32, 24), rate=8, seed=0, *, codec=None, times=None, rotation=0, muxing=None, **options
):
    """Its frames all differ. `times` are theirs, counted in 1 / `rate`. `options` go to the encoder."""
    import av

    codec = codec or ("libvpx-vp9" if str(path).endswith(".webm") else "libx264")
    width, height = size
    # One picture slides past, so that an encoder predicts frames from their neighbours.
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 4 + 1, width // 4 + frames, 3), np.uint8)
    scene = np.asarray(Image.fromarray(coarse).resize((width + 2 * frames, height)))
    with av.open(str(path), "w", options=muxing or {}) as container:
        stream = container.add_stream(codec, rate, {key: str(value) for key, value in options.items()})
        stream.width, stream.height, stream.codec_context.thread_count = width, height, 1
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv444p" if (width | height) % 2 else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        container.start_encoding()
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(scene[:, 2 * number : 2 * number + width].copy(), "rgb24")
            frame.pts, frame.time_base = times[number] if times else number, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decoded(path):
    """Every frame as (height, width, 3) bytes, as it is stored."""
    import av

    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
