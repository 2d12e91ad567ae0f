"""Default inputs for a transformers model, from its config and the signature of its forward."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from tracer.sources.samples import Inputs, Wanted, ask_for_inputs, image_sides
from tracer.sources.schema import config_parts, field_value
from tracer.sources.wrappers import parameters_of, required_by

_USUAL_IMAGE_SIDE = 224
_USUAL_SAMPLING_RATE = 16_000
_FEATURE_FRAMES_PER_SECOND = 100
_CLIP_SECONDS = 10
_FRAMES_PER_LABEL = 4
_SPECIAL_TOKEN = re.compile(r"token_(ids?|index)$|^(bos|eos|pad|unk|mask)_index$")
_ONE_LABEL = re.compile(r"For(Sequence|Image|Audio|Video)Classification|ForXVector|ForNextSentence")
_LANGUAGE_HEAD = re.compile(r"CausalLM|MaskedLM|LMHead|ConditionalGeneration|ForSpeechToText|EncoderDecoderModel")


def transformers_inputs(model: Any, wanted: Wanted) -> Inputs:
    """Text, pixels or audio; tokens for the decoder if there is one; and in training the labels of the head."""
    parameters, main = parameters_of(model), _main_input(model)
    kwargs: dict[str, Any] = {}
    notes: list[str] = []
    decodes = "decoder_input_ids" in parameters
    seq_len = _text_length(model, main, wanted, notes) if decodes or main == "input_ids" else None

    if main == "input_ids":
        x = _token_ids(model, wanted, wanted.length(model), decoder=False)
    elif main.startswith("pixel_values"):
        x = _pixels(model, wanted, notes)
        notes += [] if decodes else wanted.unused_length("images")
    elif main in ("input_features", "input_values"):
        x, frames = _audio(model, main, wanted, None if decodes else wanted.seq_len, notes)
        seq_len = seq_len or frames
    else:
        ask_for_inputs(model, f"the shape of {main} does not follow from its config", f"{{{main!r}: ...}}")
    kwargs[main if main in parameters or not parameters else next(iter(parameters))] = x

    if main == "input_ids" and _needs_pixels(model):
        kwargs["pixel_values"] = _pixels(model, wanted, notes)
    elif main.startswith("pixel_values") and _needs_text(model):
        seq_len = wanted.length(model)
        kwargs["input_ids"] = _token_ids(model, wanted, seq_len, decoder=False)
        notes = [note for note in notes if note not in wanted.unused_length("images")]
    if decodes and seq_len:
        kwargs["decoder_input_ids"] = _token_ids(model, wanted, seq_len, decoder=True)
        notes += [f"Encoder and decoder both get {seq_len:,} tokens."] if main == "input_ids" else []
    if missing := [name for name in required_by(model) if name not in kwargs]:
        ask_for_inputs(model, f"forward also needs {', '.join(missing)}", "a dict of its arguments")

    labels = _labels(model, wanted, kwargs, seq_len, notes) if wanted.training else {}
    return Inputs((), kwargs | labels, seq_len, next(iter(labels), None), notes, {}, wanted.batch_size)


def _main_input(model: Any) -> str:
    name = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    if name != "inputs":
        return name
    if hasattr(getattr(model, "encoder", None), "main_input_name"):
        return _main_input(model.encoder)
    return "pixel_values" if "Image" in type(model).__name__ else "input_ids"


def _setting(config: Any, *names: str) -> Any:
    """The first of these fields that the config or one of its sub-configs has."""
    values = (field_value(part, name) for name in names for part in config_parts(config).values())
    return next((value for value in values if value is not None), None)


def _text_length(model: Any, main: str, wanted: Wanted, notes: list[str]) -> int:
    longest = field_value(model.config, "max_target_positions")
    if wanted.seq_len is None and main != "input_ids" and longest:
        notes.append(f"The decoder gets {longest:,} tokens, the most that it takes; pass seq_len for fewer.")
        return longest
    return wanted.length(model)


def _token_ids(model: Any, wanted: Wanted, length: int, *, decoder: bool) -> torch.Tensor:
    ids = wanted.token_ids(length, _vocabulary(model, decoder), set(_special_ids(model.config)))
    if model.config.is_encoder_decoder and "ForSequenceClassification" in type(model).__name__:
        ids = ids.clone()
        ids[:, -1] = model.config.eos_token_id  # where the classifier reads
    return ids


def _vocabulary(model: Any, decoder: bool) -> int:
    """A size that the embedding table and the head both reach."""
    sizes = []
    with suppress(AttributeError, NotImplementedError, ValueError):
        sizes.append(field_value(model.config.get_text_config(decoder=True), "vocab_size"))
    with suppress(AttributeError, NotImplementedError):
        sizes.append((model.get_decoder() if decoder else model).get_input_embeddings().num_embeddings)
    if size := min(filter(None, sizes), default=None) or _setting(model.config, "vocab_size"):
        return size
    ask_for_inputs(model, "its config gives no vocabulary", "a dict of its arguments")


def _special_ids(config: Any) -> Iterator[int]:
    for part in config_parts(config).values():
        for key, value in vars(part).items():
            if _SPECIAL_TOKEN.search(key):
                yield from (id for id in (value if isinstance(value, list | tuple) else [value]) if type(id) is int)


def _needs_pixels(model: Any) -> bool:
    """Whether text alone will not do, as in CLIP."""
    dual_encoder = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")
    return "pixel_values" in required_by(model) or (dual_encoder and "pixel_values" in parameters_of(model))


def _needs_text(model: Any) -> bool:
    return "input_ids" in parameters_of(model) and "decoder_input_ids" not in parameters_of(model)


def _pixels(model: Any, wanted: Wanted, notes: list[str]) -> torch.Tensor:
    config = field_value(model.config, "vision_config") or model.config
    sides = image_sides(_setting(config, "image_size", "img_size"))
    chosen = "" if sides else ", the usual size, as the config names none; pass inputs= for another"
    height, width = sides or (_USUAL_IMAGE_SIDE, _USUAL_IMAGE_SIDE)
    channels = _setting(config, "num_channels", "in_channels") or 3
    frames = _setting(config, "num_frames", "frames_per_clip")
    notes.append(f"{f'Clips have {frames} frames of' if frames else 'Images are'} {height} x {width} pixels{chosen}.")
    return wanted.floats(*([frames] if frames else []), channels, height, width)


def _audio(
    model: Any, main: str, wanted: Wanted, frames: int | None, notes: list[str]
) -> tuple[torch.Tensor, int | None]:
    """A waveform or spectrogram, long enough to give the encoder `frames` frames; and the frames that it gives."""
    config = model.config
    bins = _setting(config, "feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins", "feature_size")
    fixed = _fixed_spectrogram(config, main, bins)
    if fixed is not None:
        notes.append(f"Audio is a spectrogram of {fixed[0]:,} x {fixed[1]:,}, the one size that the encoder takes.")
        notes += wanted.unused_length("audio of one length") if frames else []
        return wanted.floats(*fixed), None
    rate = _setting(config, "sampling_rate") or _USUAL_SAMPLING_RATE
    steps = _CLIP_SECONDS * (rate if main == "input_values" else _FEATURE_FRAMES_PER_SECOND)
    frames_of = _frame_counter(model)
    if frames is not None and frames_of is not None:
        steps = bisect_left(range(2**40), frames, lo=1, key=frames_of)
    elif frames is not None:
        notes += wanted.unused_length("audio whose frames cannot be counted beforehand")
    frames = None if frames_of is None else frames_of(steps)
    encoded = "" if frames is None else f", which the encoder sees as {frames:,} frames"
    if main == "input_values":
        notes.append(f"Audio is {steps:,} samples ({steps / rate:.3g} s at {rate / 1000:g} kHz){encoded}.")
        return wanted.floats(*([1] if field_value(config, "audio_channels") else []), steps), frames
    if bins is None:
        ask_for_inputs(model, "its config gives no width for input_features", "{'input_features': ...}")
    notes.append(f"Audio is {steps:,} steps of {bins} features{encoded}.")
    return wanted.floats(steps, bins * (field_value(config, "input_channels") or 1)), frames


def _fixed_spectrogram(config: Any, main: str, bins: int | None) -> tuple[int, int] | None:
    positions, length = field_value(config, "max_source_positions"), vars(config).get("max_length")
    if bins and main == "input_features" and positions and field_value(config, "num_mel_bins"):
        return bins, 2 * positions  # Whisper's layout: channels first, halved by a strided convolution
    if bins and main == "input_values" and length and field_value(config, "time_stride"):
        return length, bins  # cut into patches like an image
    return None


def _frame_counter(model: nn.Module) -> Callable[[int], int] | None:
    """The model's own count of encoder frames for an input of a given length."""
    for module in model.modules():
        for name in ("_get_feat_extract_output_lengths", "_get_subsampling_output_length"):
            if callable(count := getattr(module, name, None)):
                return lambda steps, count=count: int(count(torch.tensor([steps], device="cpu")))  # type: ignore[misc]
    return None


def _labels(
    model: Any, wanted: Wanted, fed: dict[str, Any], seq_len: int | None, notes: list[str]
) -> dict[str, torch.Tensor]:
    """What the head needs for its own loss; nothing for a head whose labels have no shape that follows."""
    parameters, config = parameters_of(model), model.config
    head = " ".join(base.__name__ for base in type(model).__mro__)
    if "start_positions" in parameters:
        return {"start_positions": wanted.integers(0), "end_positions": wanted.integers(0)}
    if "labels" not in parameters:
        return {}
    if _ONE_LABEL.search(head):
        soft = config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification")
        return {"labels": wanted.floats(config.num_labels) if soft else wanted.integers(0)}
    if seq_len is None:
        return {}
    if "ForTokenClassification" in head:
        return {"labels": wanted.integers(0, seq_len)}
    if "ForCTC" in head:
        length = max(1, seq_len // _FRAMES_PER_LABEL)
        notes.append(f"The transcript has {length:,} tokens, one for every {_FRAMES_PER_LABEL} frames.")
        return {"labels": wanted.token_ids(length, config.vocab_size, set(_special_ids(config)))}
    ids = fed.get("decoder_input_ids", fed.get("input_ids", fed.get("inputs")))
    is_language_head = _LANGUAGE_HEAD.search(head) or model.can_generate()
    return {"labels": ids} if ids is not None and is_language_head else {}
