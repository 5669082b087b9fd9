"""What leaving Whisper's windows unpadded does to its features, and to its own decoder's transcripts."""

import argparse
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from plait.core.parts import AUDIO
from plait.data.media.audio import load_clip
from plait.models.encoders import describe_encoder, open_encoder
from plait.models.weights.hub import Origin, quiet_transformers

RATE = 16_000


def spoken_digits(archive: Path, count: int) -> Iterator[np.ndarray]:
    with tarfile.open(archive) as tar:
        members = sorted(tar.getmembers(), key=lambda member: member.name)
        for member in members[:: max(1, len(members) // count)]:
            yield load_clip(tar.extractfile(member).read(), RATE)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path, help="a tar file of the Free Spoken Digit Dataset's recordings")
    parser.add_argument("sentences", nargs="*", type=Path, help="audio files of up to 30 s")
    parser.add_argument("--clips", type=int, default=60)
    parser.add_argument("--model", default="openai/whisper-tiny")
    options = parser.parse_args()
    stock = transformers.WhisperForConditionalGeneration.from_pretrained(options.model)
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    spec = describe_encoder(AUDIO, Origin("--model", options.model))

    def transcript(features: torch.Tensor) -> list[str]:
        outputs = BaseModelOutput(last_hidden_state=features[None])
        with quiet_transformers():
            ids = stock.generate(encoder_outputs=outputs, language="en", max_new_tokens=32)
        return re.findall(r"\w+", processor.decode(ids[0], skip_special_tokens=True).lower())

    print("| clips | windows | cosine to the stock features | relative error | the stock transcript |")
    print("|---|---|---|---|---|")
    sets = {
        "digits": list(spoken_digits(options.digits, options.clips)),
        "sentences": [load_clip(file, RATE) for file in options.sentences],
    }
    for name, clips in sets.items():
        results: dict[bool, list[tuple[float, float, bool]]] = {True: [], False: []}
        for clip in clips:
            inputs = processor(clip, sampling_rate=RATE, return_tensors="pt")
            whole = stock.model.encoder(inputs["input_features"]).last_hidden_state[0]
            said = transcript(whole)
            for pad, found in results.items():
                encoder = open_encoder(spec | {"settings": {"merge": 1, "pad": pad}})
                rows = encoder.rows(stock.model.encoder, torch.from_numpy(encoder.cut(clip)[0]))
                expected = whole[: len(rows)]
                # The decoder keeps the stock features of the silence, so that only those of the sound differ.
                heard = transcript(torch.cat([rows, whole[len(rows) :]]))
                cosine = torch.cosine_similarity(rows, expected).mean()
                found.append(
                    (float(cosine), float((rows - expected).norm() / expected.norm()), heard == said)
                )
        for pad, found in results.items() if clips else ():
            cosine, error, same = np.mean(found, axis=0)
            windows = "padded" if pad else "unpadded"
            print(f"| {len(clips)} {name} | {windows} | {cosine:.3f} | {error:.2g} | {same:.0%} |")


if __name__ == "__main__":
    main()
