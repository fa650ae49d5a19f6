"""Opens the parts of an engine to the server, the tools and the tests."""

from collections.abc import Collection
from typing import Any

from specfast.drafters.base import Speculator
from specfast.engine.api import Engine
from specfast.engine.loop import EngineLoop
from specfast.errors import ModelError, SettingError
from specfast.runtime.target import Target
from specfast.settings import EngineArgs, Settings
from specfast.utils.logging import log


class EngineCore(Engine):
    """Is an `Engine` made from `EngineArgs`, and shows the parts that the public class keeps private."""

    def __init__(self, args: EngineArgs) -> None:
        self._start(args)
        self.executor = self._executor
        self.factory = self._factory
        self.config = self.factory.config
        self.text_tokenizer = self.factory.tokenizer  # Unlike `tokenizer`, it needs no transformers.
        self.encoder = self.factory.encoder
        self.vocabulary = self.factory.vocabulary

    check_settings = Engine._check_settings

    @property
    def loop(self) -> EngineLoop:
        return self._loop

    @property
    def target(self) -> Target:
        return self._loop.stepper.target

    @property
    def speculator(self) -> Speculator | None:
        return self._loop.stepper.speculator

    def sampling_defaults(self, without: Collection[str] = ()) -> dict[str, Any]:
        """Returns the sampling settings that the checkpoint recommends, if it samples, and logs them."""
        defaults = {name: value for name, value in dict(self.config.sampling).items() if name not in without}
        try:
            Settings.of(defaults)
        except SettingError as error:
            raise ModelError(f"the checkpoint's generation config is malformed: {error}") from error
        if defaults:
            listed = ", ".join(f"{name} {value:g}" for name, value in defaults.items())
            log.info("the checkpoint's defaults for sampling apply: %s", listed)
        return defaults
