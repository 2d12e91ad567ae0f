"""From a transformers config to a module with no weights."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from tracer.errors import TraceError, near_names
from tracer.sources.quiet import quiet

FLASH_ATTENTION = "flash_attention_2"

# A config that names no class gets the first of these heads that its model type has.
_TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "IMAGE_TEXT_TO_TEXT",
    "CAUSAL_LM",
    "MASKED_LM",
    "IMAGE_CLASSIFICATION",
    "CTC",
    "AUDIO_CLASSIFICATION",
    "VIDEO_CLASSIFICATION",
    "OBJECT_DETECTION",
    "SEMANTIC_SEGMENTATION",
    "DEPTH_ESTIMATION",
)
_INITIALISERS = {nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_, nn.init.constant_}


class _SkipInitialisers(TorchFunctionMode):
    """Leaves parameters unfilled, in this thread only. Buffers get their values as usual."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _INITIALISERS and isinstance(kwargs.get("tensor"), nn.Parameter):
            return kwargs["tensor"]
        return func(*args, **kwargs)


def build_model(model_class: Any, config: PreTrainedConfig, dtype: torch.dtype, name: str) -> nn.Module:
    """A new `model_class` on the meta device. `config` is left as it was."""
    config = copy.deepcopy(config)
    flash = [part for part in config_parts(config) if _is_flash(part._attn_implementation)]
    for part in flash:
        part._attn_implementation_internal = None  # or transformers would import, or download, the kernels
    try:
        with quiet(), torch.device("meta"), _SkipInitialisers():
            model = model_class._from_config(config, dtype=dtype)
    except TraceError:
        raise
    except ImportError as error:
        raise TraceError(f"{name} needs a package that is not installed: {one_line(error)}") from error
    except Exception as error:
        raise TraceError(
            f"{model_class.__name__} cannot be built from {name}: {type(error).__name__}: {one_line(error)} "
            "Check the config's sizes against the model's original config.json."
        ) from error
    if flash:
        _ask_for_flash(model, {type(part) for part in flash})
    return model


def _is_flash(implementation: str | None) -> bool:
    return implementation is not None and ("flash" in implementation or "/" in implementation)


def _ask_for_flash(model: nn.Module, config_classes: set[type]) -> None:
    # Sub-models may hold copies of their part of the config.
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            for part in config_parts(config):
                if type(part) in config_classes:
                    part._attn_implementation_internal = FLASH_ATTENTION


def config_parts(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """`config` and all its sub-configs."""
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from config_parts(value)


def model_class_for(config: PreTrainedConfig, name: str) -> tuple[Any, list[str]]:
    """The class that `architectures` names, else the model type's usual task head; and a note if it was chosen."""
    named = config.architectures[0] if config.architectures else None
    if named is not None and hasattr(transformers, named):
        return getattr(transformers, named), []
    usual = _usual_class_name(config)
    if usual is None:
        raise TraceError(
            f"{name} names no model class that transformers {transformers.__version__} has."
            f"{near_names(named or '', dir(transformers))} Set 'architectures', or pass the module itself."
        )
    reason = "names no model class" if named is None else f"names {named!r}, which transformers lacks"
    return getattr(transformers, usual), [f"The config {reason}, so {usual} was built."]


def _usual_class_name(config: PreTrainedConfig) -> str | None:
    from transformers.models.auto import modeling_auto

    tasks = list(_TASKS)
    if getattr(config, "is_decoder", None) is False:  # BERT and its kin have a causal head too
        tasks.insert(tasks.index("CAUSAL_LM"), "MASKED_LM")
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks]
    for table in [*tables, modeling_auto.MODEL_MAPPING_NAMES]:
        if names := table.get(config.model_type):
            return names if isinstance(names, str) else names[0]
    return None


def one_line(error: BaseException) -> str:
    """A library's message as one sentence of bounded length."""
    text = " ".join(str(error).split()).rstrip(".")
    return f"{text[:400]}{'...' if len(text) > 400 else '.'}"
