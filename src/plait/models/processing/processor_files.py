"""A released model's processor, read piece by piece."""

import json
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from plait.core.sample.video_info import Sampling
from plait.models.chat.template import one_template
from plait.models.processing.processor_settings import Json, changed, ignored, refuse_ignored, refuse_unknown
from plait.models.weights.hub import Origin, quiet_transformers
from plait.recipe import ModelSettings

_WHOLE, _MEDIUM, _VIDEO = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_ADVICE = "It must be a Hugging Face model's name or folder, and model.processor must suit it."


class ProcessorFiles:
    """Picklable. Everything here has the recipe's `model.processor` applied."""

    tokenizer: Any
    chat_template: str
    medium: Any
    """transformers' image processor, or feature extractor."""
    settings: Json
    """The processor's own, such as `image_seq_len`."""
    given: Json
    """The recipe's `model.processor`."""
    saved: Json
    """The settings of `medium` in the model's files."""

    def __init__(
        self, origin: Origin, settings: ModelSettings, defaults: Json, *, is_audio: bool, template: str | None
    ) -> None:
        """`defaults` has the processor's own settings. `template` serves if it has none saved."""
        self._section, self.given = "feature_extractor" if is_audio else "image_processor", settings.processor
        self._origin = origin
        self._own = {key: value for key, value in self.given.items() if key in defaults}
        self._of_media = {key: value for key, value in self.given.items() if key not in defaults}
        loader = transformers.AutoFeatureExtractor if is_audio else transformers.AutoImageProcessor
        options: Json = {"revision": origin.revision, "trust_remote_code": False}
        with origin.reading("processor", _ADVICE):
            self._files = {name: found for name in (_WHOLE, _MEDIUM, _VIDEO) if (found := origin.json(name))}
            whole = self._files.get(_WHOLE, {})
            if not (whole.get(self._section) or _MEDIUM in self._files):
                raise origin.error("has no processor; save one beside the model")
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(origin.name, **options)
            self._base = loader.from_pretrained(origin.name, **options)
            refuse_unknown(self.given, self._base, defaults)
            self.saved = whole.get(self._section) or self._files[_MEDIUM]
            of_medium = self._changed(self.saved)
            self.medium = type(self._base).from_dict(of_medium) if self._of_media else self._base
            saved, _ = transformers.ProcessorMixin.get_processor_dict(origin.name, revision=origin.revision)
        self.settings = {key: whole.get(key, usual) for key, usual in defaults.items()} | self._own
        chosen = (
            settings.chat_template or saved.get("chat_template") or template or self.tokenizer.chat_template
        )
        if not (chosen := one_template(chosen)):
            raise origin.error("has no chat template; set model.chat_template")
        self.chat_template = chosen

    @cached_property
    def video(self) -> Any:
        """transformers' video processor, in a family that has one. Ask before it goes to a worker."""
        with self._origin.reading("video processor", _ADVICE):
            return self._video_class.from_dict(self._changed(self._saved_video, video=True))

    def ignored(self) -> list[str]:
        return list(ignored(self._of_media, self._base, self.medium))

    def refuse_ignored(self) -> None:
        refuse_ignored(self._of_media, self._base, self.medium)

    def save(self, folder: Path) -> None:
        """In the files that they came in, which whatever read the base can read."""
        with quiet_transformers():
            self.tokenizer.save_pretrained(folder)
        (folder / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")
        files = {
            name: self._changed(content, video=content is self._saved_video)
            for name, content in self._files.items()
        }
        whole = {key: value for key, value in self._files.get(_WHOLE, {}).items() if key != "chat_template"}
        sections = {
            key: self._changed(whole[key], video=whole[key] is self._saved_video)
            for key in (self._section, "video_processor")
            if key in whole
        }
        _write(folder, files | {_WHOLE: whole | sections | self._own})

    @property
    def _saved_video(self) -> Json:
        return _video_section(self._files)

    @cached_property
    def _video_class(self) -> Any:
        with self._origin.reading("video processor", _ADVICE):
            return type(
                transformers.AutoVideoProcessor.from_pretrained(
                    self._origin.name, revision=self._origin.revision, trust_remote_code=False
                )
            )

    def _changed(self, saved: Json, *, video: bool = False) -> Json:
        settings = deepcopy(changed(saved, self._of_media, self._base))
        # Qwen3-VL's video processor knows no `max_pixels`, and bounds each frame in tokens instead.
        if video and (most := self.given.get("max_pixels")) and bounds_whole_videos(self._video_class):
            token = (self.medium.patch_size * self.medium.merge_size) ** 2
            settings |= {"cap_pixels_per_frame": True, "max_video_tokens": max(1, int(most // token))}
        return settings


def save_sampling(folder: Path, sampling: Sampling, *, by_default: bool) -> None:
    """Makes a saved video processor sample frames so. With `by_default` it does that without being asked."""
    paths = (folder / name for name in (_WHOLE, _MEDIUM, _VIDEO))
    files = {path.name: json.loads(path.read_bytes()) for path in paths if path.exists()}
    saved = _video_section(files)
    # SmolVLM2's bound is `num_frames`, unless it has a section for it. In others that would outrank `fps`.
    is_smolvlm = json.loads((folder / "config.json").read_bytes())["model_type"] == "smolvlm"
    if "video_sampling" in saved:
        saved["video_sampling"] |= sampling._asdict()
    elif is_smolvlm:
        saved |= {"fps": sampling.fps, "num_frames": sampling.max_frames}
    else:
        saved |= {**sampling._asdict(), "num_frames": None}
    if by_default:
        saved["do_sample_frames"] = True
    _write(folder, files)


def _video_section(files: dict[str, Json]) -> Json:
    return files.get(_WHOLE, {}).get("video_processor") or files.get(_VIDEO) or files.get(_MEDIUM, {})


def _write(folder: Path, files: dict[str, Json]) -> None:
    for name, content in files.items():
        if content:
            (folder / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def bounds_whole_videos(video_class: type) -> bool:
    """Whether a video processor's `size` counts the pixels of all frames together."""
    return issubclass(video_class, transformers.Qwen3VLVideoProcessor)
