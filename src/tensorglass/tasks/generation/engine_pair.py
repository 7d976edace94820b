"""An encoder-decoder's two engines, which share their weights, one file, one report and each recording."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensorglass.api.engine import Engine, core_of
from tensorglass.api.loading import load_engine
from tensorglass.api.saving import program_to_save, save_engine
from tensorglass.engine.core import EngineCore
from tensorglass.engine.files import embedded_sections
from tensorglass.engine.report import Report
from tensorglass.engine.sharing import SharingInstance, weight_spans
from tensorglass.program.container import Section
from tensorglass.program.embedded import EmbeddedContainer, offset_within
from tensorglass.program.engine_file import EngineFile
from tensorglass.system.files import Path
from tensorglass.weights.shared import WeightStore

if TYPE_CHECKING:
    from tensorglass.debug.folders import DumpWriter
    from tensorglass.debug.recording import Recording

# The name under which the encoder is kept in the decoder's file.
ENCODER = "encoder"
_KV_CACHE_INPUTS = ("keys", "values")


class EnginePair(Engine):
    """The decoder's engine, with its `encoder`. Calling it calls the decoder, and all else covers both."""

    def __init__(self, decoder: EngineCore, encoder: EngineCore) -> None:
        super().__init__(decoder)
        self._host = decoder.specializations.current
        instance = encoder.specializations.current
        if not isinstance(instance, SharingInstance):
            store = WeightStore()
            held = store.add(self._host.weight_block(), weight_spans(self._host.program))
            instance = SharingInstance(instance, store)
            del held  # The store's own references are weak.
        self._guest = instance
        self.encoder = Engine(replace(encoder, specializations=instance))

    @classmethod
    def load(cls, file: EngineFile, trust_code: bool, options: Mapping[str, Any]) -> "EnginePair":
        """Make both engines from their file, as `load_engine` makes one."""
        with file.reading(ENCODER):
            encoder_file = EngineFile(EmbeddedContainer(file.container, ENCODER))
        decoder, encoder = (core_of(load_engine(x, trust_code, options)) for x in (file, encoder_file))
        return cls(decoder, encoder)

    def encoder_sections(self) -> dict[str, Section]:
        """Make the sections that the encoder adds to the decoder's file."""
        program, backend = program_to_save(self._guest)
        return embedded_sections(ENCODER, core_of(self.encoder), self._guest, program, backend, self._host)

    def save(self, path: Path) -> None:
        save_engine(path, self._core, self.encoder_sections())

    @property
    def report(self) -> Report:
        encoder = self.encoder.report
        decoder = super().report
        block = self._host.weight_block()
        own_bytes = sum(x.size for x in self._guest.buffers.values() if offset_within(x, block) is None)
        sums = ("kernels", "fallbacks", "arena_bytes", "lower_bound_bytes", "float32_layers")
        totals = {name: getattr(encoder, name) + getattr(decoder, name) for name in sums}
        return replace(decoder, weight_bytes=decoder.weight_bytes + own_bytes, **totals)

    @property
    def tensor_names(self) -> list[str]:
        return list(dict.fromkeys(self.encoder.tensor_names + super().tensor_names))

    @contextlib.contextmanager
    def _recording(self, writer: "DumpWriter | None", names: Any, settings: Mapping[str, Any]) -> "Iterator[Recording]":
        """Record the calls of each engine that has one of the tensors. By default those leave out the KV cache."""
        from tensorglass.debug import config, recording

        locators = {engine: engine._locator() for engine in (self.encoder, self)}
        chosen = config.configure(names, settings)
        patterns = chosen.names
        if patterns is None:
            inputs = [name for x in locators.values() for name in x.inputs if name not in _KV_CACHE_INPUTS]
            outputs = [name for x in locators.values() for name in x.outputs]
            patterns = (inputs if chosen.inputs else []) + (outputs if chosen.outputs else [])
        # This raises the error for a name that neither has.
        locators[self].select(x for x in patterns if not locators[self.encoder].select([x], missing_ok=True))
        recorded = recording.Recording(replace(chosen, names=patterns), writer, missing_ok=True)
        with contextlib.ExitStack() as stack:
            stack.callback(recording.finish, recorded)
            for engine, locator in locators.items():
                if not patterns or locator.select(patterns, missing_ok=True):
                    stack.enter_context(engine._attached(recorded))
            yield recorded
