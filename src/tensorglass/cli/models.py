"""Finds the model that a command names, and inputs for it."""

import importlib.util
import logging
import os
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tensorglass.errors import TensorglassError
from tensorglass.system.files import FileKind, recognise
from tensorglass.tables import first_line


class ModelError(TensorglassError):
    """The model that a command names can't be loaded."""


class ModelWithInputs(NamedTuple):
    """The first arguments of `tg.compile`."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any = None


@dataclass(frozen=True)
class ModelSpec:
    """A model as a command names it: a Hugging Face name or folder, or `file.py:function`.

    `batch` and `length` are for the former, and None lets that dimension vary.
    """

    name: str
    batch: int | None
    length: int | None

    @property
    def is_function(self) -> bool:
        return self.name.rpartition(":")[0].endswith(".py")

    def example(self) -> ModelWithInputs:
        """Load the model and make its example inputs, which are the same on every call."""
        if self.name.endswith(".py"):
            raise ModelError(f"Name the function that builds the model, as in '{self.name}:build'.")
        if not self.is_function and (os.path.isfile(self.name) or self.name.endswith((".pt", ".pth", ".tg"))):
            raise ModelError(f"'{self.name}' is no Hugging Face name or folder, file.py:function, .pt2 or .onnx.")
        require("torch")
        import torch

        torch.manual_seed(0)
        file, _, function = self.name.rpartition(":")
        return _from_file(Path(file), function) if self.is_function else self._from_hub()

    def load(self) -> tuple[Any, tuple[Any, ...]]:
        """Give the model as an `nn.Module` in eval mode that takes only positional inputs, and those inputs."""
        model, args, kwargs, _ = self.example()
        from tensorglass.cli.wrappers import ByPosition

        if kwargs or not hasattr(model, "eval"):
            model = ByPosition(model, tuple(kwargs)).eval()
        return model, (*args, *kwargs.values())

    def _from_hub(self) -> ModelWithInputs:
        """Load a Hugging Face model with the head that it was trained for. An encoder-decoder gives its encoder."""
        require("transformers")
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        try:
            config = transformers.AutoConfig.from_pretrained(self.name)
            model = _head(transformers, config).from_pretrained(self.name, dtype=torch.float32)
        except Exception as error:  # The hub's client raises many kinds, for a wrong name as for a lost connection.
            raise ModelError(f"Can't load '{self.name}' as a Hugging Face model: {first_line(error)}") from None
        model = model.get_encoder() if config.is_encoder_decoder else model
        model.config.use_cache = False
        inputs = self._inputs(model, config)
        free = [0] if self.batch is None else []
        if self.length is None and "input_ids" in inputs:
            free.append(1)
        dynamic = {name: dict.fromkeys(free, torch.export.Dim.AUTO) for name in inputs} if free else None
        return ModelWithInputs(model.eval(), (), inputs, dynamic)

    def _inputs(self, model: Any, config: Any) -> dict[str, Any]:
        """Make up tokens, images or audio features that fit a Hugging Face model."""
        import torch

        main = model.main_input_name
        batch = self.batch or 2
        if main == "input_ids" and hasattr(config, "vocab_size"):
            limit = getattr(config, "max_position_embeddings", self.length or 128)
            if (length := self.length or min(128, max(limit // 2, 2))) > limit:
                raise ModelError(f"--length is {self.length}, but '{self.name}' takes at most {limit} tokens.")
            tokens = torch.randint(config.vocab_size, (batch, length))
            inputs = {main: tokens, "attention_mask": torch.ones_like(tokens)}
            # Only a head that scores pairs of texts needs to be told which is which.
            if getattr(config, "type_vocab_size", 0) > 1 and type(model).__name__.endswith(_PAIR_HEADS):
                inputs["token_type_ids"] = torch.zeros_like(tokens)
            return inputs
        if main == "pixel_values" and isinstance(side := getattr(config, "image_size", 224), int):
            return {main: torch.randn(batch, getattr(config, "num_channels", 3), side, side)}
        if main == "input_features" and hasattr(config, "num_mel_bins"):
            return {main: torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)}
        raise ModelError(
            f"Can't make up '{main}' for '{self.name}'. Build the model and its inputs in a file.py:function."
        )


_PAIR_HEADS = ("ForSequenceClassification", "ForQuestionAnswering")
_HEADS = ("ForCausalLM", "ForTokenClassification", "ForImageClassification", *_PAIR_HEADS)


def _head(transformers: Any, config: Any) -> Any:
    """Choose the Auto class for a checkpoint. It keeps its head, unless that only served its pretraining."""
    saved = [name.replace("LMHeadModel", "ForCausalLM") for name in config.architectures or ()]
    head = next((head for head in _HEADS for name in saved if name.endswith(head)), "")
    return getattr(transformers, "AutoModel" if config.is_encoder_decoder else f"AutoModel{head}")


def load_exported(path: str) -> Any:
    """Open a `.pt2` file that `torch.export.save` wrote."""
    try:
        with open(path, "rb") as file:
            kind = recognise(file.read(32)) or "of another kind"
            if kind is not FileKind.ZIP:
                raise ModelError(f"'{path}' is not an exported program: it is {kind}.")
    except OSError as error:
        raise ModelError(f"Can't read '{path}': {error.strerror}.") from None
    try:
        zipfile.ZipFile(path).close()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise ModelError(f"'{path}' is truncated or damaged: {error}.") from None
    require("torch")
    import torch

    logger = logging.getLogger("torch.export")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # It logs a traceback of its own.
    try:
        return torch.export.load(path)
    except MemoryError:
        raise
    except Exception as error:
        raise ModelError(f"PyTorch can't load '{path}' as an exported program: {first_line(error)}") from None
    finally:
        logger.setLevel(level)


def _from_file(file: Path, name: str) -> ModelWithInputs:
    """Run a user's file, and call its function `name` for the model and its inputs."""
    import torch

    spec = importlib.util.spec_from_file_location(file.stem, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise ModelError(f"There is no file '{file}'.")
    sys.path.insert(0, str(file.resolve().parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)
    try:
        spec.loader.exec_module(module)
        build = getattr(module, name, None)
        built = build() if callable(build) else None
    except (Exception, SystemExit) as error:  # The user's own code.
        raise ModelError(f"{file}:{name} raised {type(error).__name__}: {first_line(error)}") from None
    if not callable(build):
        raise ModelError(f"'{file}' has no function '{name}'.")
    match built:
        case (model, torch.Tensor() | tuple() | list() | dict() as inputs, *dynamic) if (
            callable(model) and not dynamic[1:]
        ):
            model = model.eval() if isinstance(model, torch.nn.Module) else model
            if isinstance(inputs, dict):
                return ModelWithInputs(model, (), inputs, *dynamic)
            return ModelWithInputs(
                model, (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs), {}, *dynamic
            )
    raise ModelError(f"{file}:{name} should return (model, inputs), where inputs is a tensor, a tuple or a dict.")


def require(package: str) -> None:
    """Raise a clear error if an optional package is missing, before it is imported."""
    if importlib.util.find_spec(package) is None:
        raise ModelError(f"This needs the package '{package}', which is not installed.")
