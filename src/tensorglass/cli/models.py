"""Finds the model that a command names, and inputs for it."""

import importlib.util
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorglass.errors import TensorglassError


class ModelError(TensorglassError):
    """The model that a command names can't be loaded."""


@dataclass(frozen=True)
class ModelSpec:
    """A Hugging Face name or folder, or `file.py:function`. The sizes apply to Hugging Face models."""

    name: str
    batch: int
    length: int

    def load(self) -> tuple[Any, tuple[Any, ...]]:
        """An `nn.Module` in eval mode, and its positional inputs. The same on every call."""
        torch = _require("torch")
        torch.manual_seed(0)
        file, colon, function = self.name.rpartition(":")
        if self.name.endswith(".py"):
            raise ModelError(f"Name the function that builds the model, as in '{self.name}:build'.")
        model, inputs = _from_file(Path(file), function) if colon and file.endswith(".py") else self._from_hub()
        return model.eval(), inputs

    def _from_hub(self) -> tuple[Any, tuple[Any, ...]]:
        torch, transformers = _require("torch"), _require("transformers")
        from tensorglass.cli.wrappers import ByPosition

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        try:
            config = transformers.AutoConfig.from_pretrained(self.name)
            generates = any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.architectures or ())
            head = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
            model = head.from_pretrained(self.name, dtype=torch.float32)
        except Exception as error:  # The hub's client raises many kinds, for a wrong name as for a lost connection.
            raise ModelError(f"Can't load '{self.name}' as a Hugging Face model: {first_line(error)}") from None
        model = model.get_encoder() if config.is_encoder_decoder else model
        inputs = self._inputs(model.main_input_name, config)
        fixed = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
        return ByPosition(model, tuple(inputs), fixed), tuple(inputs.values())

    def _inputs(self, main: str, config: Any) -> dict[str, Any]:
        torch = _require("torch")
        if main == "input_ids" and hasattr(config, "vocab_size"):
            if self.length > (limit := getattr(config, "max_position_embeddings", self.length)):
                raise ModelError(f"--length is {self.length}, but '{self.name}' takes at most {limit} tokens.")
            tokens = torch.randint(config.vocab_size, (self.batch, self.length))
            return {main: tokens, "attention_mask": torch.ones_like(tokens)}
        if main == "pixel_values" and isinstance(side := getattr(config, "image_size", 224), int):
            return {main: torch.randn(self.batch, getattr(config, "num_channels", 3), side, side)}
        if main == "input_features" and hasattr(config, "num_mel_bins"):
            return {main: torch.randn(self.batch, config.num_mel_bins, 2 * config.max_source_positions)}
        raise ModelError(
            f"Can't make up '{main}' for '{self.name}'. Build the model and its inputs in a file.py:function."
        )


def _from_file(file: Path, name: str) -> tuple[Any, tuple[Any, ...]]:
    torch = _require("torch")
    from tensorglass.cli.wrappers import ByPosition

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
    except Exception as error:  # The user's own code.
        raise ModelError(f"{file}:{name} raised {type(error).__name__}: {first_line(error)}") from None
    if not callable(build):
        raise ModelError(f"'{file}' has no function '{name}'.")
    match built:
        case (model, dict() as inputs) if callable(model):
            return ByPosition(model, tuple(inputs), {}), tuple(inputs.values())
        case (model, torch.Tensor() | tuple() | list() as inputs) if callable(model):
            positional = (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs)
            return model if isinstance(model, torch.nn.Module) else ByPosition(model, (), {}), positional
    raise ModelError(f"{file}:{name} should return (model, inputs), where inputs is a tensor, a tuple or a dict.")


def _require(package: str) -> Any:
    if importlib.util.find_spec(package) is None:
        raise ModelError(f"This needs the package '{package}', which is not installed.")
    return importlib.import_module(package)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
