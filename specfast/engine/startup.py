"""Loads an engine's models, with sizes that all ranks have room for, and readies their kernels."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch

from specfast.backends import select
from specfast.backends.base import Backend
from specfast.distributed import launch
from specfast.distributed.group import TensorParallelGroup
from specfast.drafters.auto import DrafterChoice, choose_drafter
from specfast.drafters.ngram import History
from specfast.engine.executor import DistributedExecutor, LocalExecutor, Worker
from specfast.engine.stepper import Stepper
from specfast.errors import SettingError
from specfast.loader.loader import Loader
from specfast.loader.shard import rank_counts
from specfast.loader.sizing import CacheSize
from specfast.models.families import read_config
from specfast.models.layers.attention import AttentionConfig
from specfast.models.opening import open_model
from specfast.runtime.target import Target
from specfast.settings import EngineArgs
from specfast.utils.logging import log
from specfast.utils.machine import capacity_errors


def load_models(
    args: EngineArgs,
) -> tuple[Loader, DrafterChoice, Stepper | None, LocalExecutor | DistributedExecutor]:
    """Only rank 0 gets a stepper. On the other ranks, the executor runs the passes that rank 0 sends."""
    device = select.pick_device(args.device, args.backend, args.tensor_parallel > 1)
    group = TensorParallelGroup(device) if 1 < args.tensor_parallel == launch.world_size() else None
    threads = select.pick_threads(args.threads, args.tensor_parallel > 1)
    # Tensors made in inference mode could not be written outside it.
    with group.synchronized() if group else nullcontext(), capacity_errors(), torch.inference_mode(False):
        loader, drafter = _plan_models(args, device, threads, group)
        if group:
            group.before_close = loader.backend.close
        compiles = select.compiles_kernels(loader.backend)
        with _compiling(loader, drafter, threads) if compiles else nullcontext():
            built = _build(loader, drafter, loader.backend)
    stepper, worker = (built, None) if isinstance(built, Stepper) else (None, built)
    executor = DistributedExecutor(group, worker) if group else LocalExecutor()
    if compiles:
        executor.call(partial(_warm_up, built))
    return loader, drafter, stepper, executor


def _build(loader: Loader, drafter: DrafterChoice, backend: Backend) -> Stepper | Worker:
    """Loads this rank's models."""
    decoder, pool = loader.load_target(drafter.cache, backend)
    if not loader.is_driver:
        return Worker(decoder, pool)
    target = Target(decoder, pool)
    speculator = drafter.spec.load(target) if drafter.spec else None
    return Stepper(target, speculator, History() if drafter.name and loader.prefix_cache else None)


def _warm_up(built: Stepper | Worker) -> None:
    """Runs every pass once with no live row, which loads its kernels, makes its scratch and captures it."""
    with capacity_errors():
        if isinstance(built, Stepper):
            built.warm_up()
        else:
            built.graphs[0].warm_up()  # All of a worker's runners launch the same kernels.


def _compiling(loader: Loader, drafter: DrafterChoice, threads: int) -> AbstractContextManager[None]:
    """Compiles every kernel that this rank can launch, while the block loads its models."""
    from specfast.backends.triton.compiler import compiling  # Only a GPU needs Triton.

    # A drafter without weights has no kernels. It may be a user's object, which must be loaded only once.
    if drafter.spec and not drafter.spec.weight_bytes:
        drafter = drafter._replace(spec=None)

    def dry_run(backend: Backend) -> None:
        _warm_up(_build(loader, drafter, backend))

    return compiling(loader.backend, dry_run, threads, quiet=not loader.is_driver)


def _plan_models(
    args: EngineArgs, device: torch.device, threads: int, group: TensorParallelGroup | None
) -> tuple[Loader, DrafterChoice]:
    """Opens the target and its drafter and sizes their cache, without reading a weight."""
    dtype = select.pick_dtype(args.dtype)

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
    loader, drafter = group.run_on_all(plan)
    shapes = {name: tensor.shape for name, tensor in loader.target.tensors.items()}
    backend = loader.backend.name, loader.backend.dtype, args.cuda_graphs
    model = shapes, loader.target.format, backend, args.max_batch
    sizes, models = zip(*group.all_gather_object((drafter.cache, model)), strict=True)
    if any(other != model for other in models):
        raise SettingError(
            "the ranks differ in their model, quantize, dtype, backend, cuda_graphs or max_batch:"
            " give all the same"
        )
    size = CacheSize(*map(min, zip(*sizes, strict=True)))
    if loader.is_driver and size.context < drafter.cache.context:
        log.warning("memory is short on another rank: the context is %d tokens", size.context)
    return loader, drafter._replace(cache=size)
