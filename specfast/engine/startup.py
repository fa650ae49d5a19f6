"""Plans what an engine will load, with sizes that all ranks have room for."""

import torch

from specfast.backends import select
from specfast.distributed import launch
from specfast.distributed.group import TensorParallelGroup
from specfast.drafters.auto import DrafterChoice, choose_drafter
from specfast.errors import SettingError
from specfast.loader.loader import CacheSize, Loader
from specfast.loader.shard import rank_counts
from specfast.models.families import read_config
from specfast.models.layers.attention import AttentionConfig
from specfast.models.opening import open_model
from specfast.settings import EngineArgs
from specfast.utils.logging import log


def plan_models(
    args: EngineArgs, device: torch.device, group: TensorParallelGroup | None
) -> tuple[Loader, DrafterChoice]:
    """Opens the target and its drafter and sizes their cache, without reading a weight."""
    dtype, threads = (
        select.pick_dtype(args.dtype),
        select.pick_threads(args.threads, args.tensor_parallel > 1),
    )

    def plan() -> tuple[Loader, DrafterChoice]:
        files = open_model(args.model, args.revision, args.adapter)
        config = read_config(files)
        heads = config.of_kind(AttentionConfig)[0].heads
        launch.check(files.name, heads, rank_counts(config), args.tensor_parallel)
        backend = select.make_backend(args.backend, device, dtype, config.dtype, threads, args.cuda_graphs)
        loader = Loader(args, files, config, backend, group)
        return loader, choose_drafter(args.draft if loader.is_driver else None, loader)

    if group is None:
        return plan()
    loader, own = group.run_on_all(plan)
    shapes = {name: tensor.shape for name, tensor in loader.target.tensors.items()}
    backend = loader.backend.name, loader.backend.dtype, args.cuda_graphs
    model = shapes, loader.target.format, backend, args.max_batch
    contexts, pools, models = zip(*group.all_gather_object((*own.cache, model)), strict=True)
    if any(other != model for other in models):
        raise SettingError(
            "the ranks differ in their model, quantize, dtype, backend, cuda_graphs or max_batch:"
            " give all the same"
        )
    if loader.is_driver and min(contexts) < own.cache.context:
        log.warning("memory is short on another rank: the context is %d tokens", min(contexts))
    return loader, own._replace(cache=CacheSize(min(contexts), min(pools)))
