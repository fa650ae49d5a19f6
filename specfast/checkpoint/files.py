"""A model as the loader gets it."""

from specfast.checkpoint.folder import Folder
from specfast.checkpoint.lora import Adapter


class ModelFiles(Folder):
    """A model's files, with the adapter, if any, that is to be merged into its weights."""

    adapter: Adapter | None = None
